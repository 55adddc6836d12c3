from inspect_ai import task
from inspect_ai.dataset import Sample
from scripted import scripted_task

FETCH = """python3 -c "
from urllib.request import urlopen
print(*(urlopen(f'http://orders:8000/{name}').read().decode().strip() for name in ('customer', 'open')))"
"""


@task
def orders():
    """Each sample has its own second service, built from its metadata."""
    return scripted_task(
        [
            Sample(input=FETCH, metadata={"customer": name}, files={"orders:open": count}, target=f"{name} {count}")
            for name, count in (("first", "3"), ("second", "14"))
        ]
    )
