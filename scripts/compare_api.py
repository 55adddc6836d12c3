"""Compares the public crates of a release with today's. scripts/semver runs it.

usage: compare_api.py RELEASE TODAY [CRATE...]

Each folder holds the output of `cargo metadata`, and rustdoc's JSON for each library.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

Json = Any

# The fields of rustdoc's JSON that hold an item's id, or a list of ids.
ID_FIELDS = {"id", "root", "items", "impls", "fields", "variants", "implementations", "tuple"}
LOCAL_CRATE = 0


def public_packages(folder: Path) -> dict[str, Json]:
    packages = json.loads((folder / "metadata").read_bytes())["packages"]
    return {
        package["name"]: package
        for package in packages
        if package["publish"] != [] and not package["description"].endswith("(internal)")
    }


def enabled_by(features: dict[str, list[str]], name: str) -> set[str]:
    """The features of the same package that the feature `name` turns on, and `name` itself."""
    enabled = {name}
    for other in features[name]:
        if other in features:
            enabled |= enabled_by(features, other)
    return enabled


def feature_breaks(released: dict[str, list[str]], today: dict[str, list[str]]) -> list[str]:
    breaks = []
    for name in released:
        if name not in today:
            breaks.append(f"the feature `{name}` is gone")
            continue
        for lost in sorted(enabled_by(released, name) - enabled_by(today, name)):
            breaks.append(f"the feature `{name}` no longer turns on `{lost}`")
    return breaks


def shift_ids(value: Json, offset: int, is_id: bool = False) -> Json:
    """A copy of `value` with `offset` added to each item id."""
    if isinstance(value, dict):
        return {field: shift_ids(inner, offset, field in ID_FIELDS) for field, inner in value.items()}
    if isinstance(value, list):
        return [shift_ids(inner, offset, is_id) for inner in value]
    if is_id and isinstance(value, int):
        return value + offset
    return value


def merge(crate: Json, other: Json) -> dict[tuple[str, ...], int]:
    """Copies the items of `other` into `crate`. Returns the new id of each, by kind and path."""
    offset = 1 + max(int(item_id) for table in ("index", "paths") for item_id in crate[table])
    crate_offset = max(int(crate_id) for crate_id in crate["external_crates"])
    for crate_id, external in other["external_crates"].items():
        crate["external_crates"][str(int(crate_id) + crate_offset)] = external
    for table in ("index", "paths"):
        for item_id, item in shift_ids(other[table], offset).items():
            if item["crate_id"] != LOCAL_CRATE:
                item["crate_id"] += crate_offset
            crate[table][str(int(item_id) + offset)] = item
    return {
        (summary["kind"], *summary["path"]): int(item_id) + offset
        for item_id, summary in other["paths"].items()
        if summary["crate_id"] == LOCAL_CRATE
    }


def load_with_reexports(folder: Path, library: str) -> Json:
    """A library's JSON, with what it re-exports from sandkit's other crates made its own.

    cargo-semver-checks does not follow a re-export into another crate. It would report an item that moved there as
    missing, and would not see a later change to that item.
    """
    crate = json.loads((folder / f"{library}.json").read_bytes())
    merged: dict[str, dict[tuple[str, ...], int]] = {}
    reexports = [item["inner"]["use"] for item in crate["index"].values() if "use" in item["inner"]]
    for reexport in reexports:
        summary = crate["paths"].get(str(reexport["id"]))
        if summary is None or summary["crate_id"] == LOCAL_CRATE:
            continue
        source = summary["path"][0]
        if not (folder / f"{source}.json").exists():
            continue
        if source not in merged:
            merged[source] = merge(crate, load_with_reexports(folder, source))
        reexport["id"] = merged[source][(summary["kind"], *summary["path"])]
    return crate


def signatures_are_compatible(release: Path, today: Path, library: str) -> bool:
    # Whatever the version numbers say, nothing may break.
    command = ["cargo", "semver-checks", "--release-type", "minor"]
    with tempfile.TemporaryDirectory() as scratch:
        for side, folder in (("baseline", release), ("current", today)):
            path = Path(scratch) / f"{side}.json"
            path.write_text(json.dumps(load_with_reexports(folder, library)))
            command += [f"--{side}-rustdoc", str(path)]
        return subprocess.run(command, check=False).returncode == 0


def main(release: Path, today: Path, names: list[str]) -> int:
    released_packages = public_packages(release)
    packages = public_packages(today)
    breaks = []
    for name in names or released_packages:
        if name not in released_packages or name not in packages:
            breaks.append(f"{name}: it is not a public crate both at that commit and today")
            continue
        released = released_packages[name]
        breaks += [f"{name}: {reason}" for reason in feature_breaks(released["features"], packages[name]["features"])]
        for target in released["targets"]:
            if "lib" in target["kind"] and not signatures_are_compatible(release, today, target["name"]):
                breaks.append(f"{name}: cargo-semver-checks failed, as shown above")
    if not released_packages:
        breaks.append("there is no public crate at that commit")
    print("\n".join(breaks) or f"No break in {len(names or released_packages)} public crates.", file=sys.stderr)
    return 1 if breaks else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
