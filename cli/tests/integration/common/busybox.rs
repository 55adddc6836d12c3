//! A small base image with two users, for builds and compose files.

use super::{Machine, host};

/// No registry has this host, so a name that is not found reaches nobody.
pub(crate) const BASE_IMAGE: &str = "localhost:1/sandkit-base:1";

/// Every time is fixed, so that each test makes the same image.
const MAKE_ARCHIVE: &str = r#"
    mkdir -p base/root/bin base/root/etc base/root/tmp base/root/home/app base/root/data/folder; cd base/root
    cp /bin/busybox bin
    for applet in $(bin/busybox --list | grep -vx busybox); do ln -s busybox bin/$applet; done
    printf '%s\n' root:x:0:0::/root:/bin/sh app:x:1000:100::/home/app:/bin/sh >etc/passwd
    printf '%s\n' root:x:0: users:x:100: extra:x:200:app >etc/group
    echo old >data/old; echo inner >data/folder/inner; ln -s data data-link
    chmod -R u=rwX,go=rX .; chmod 1777 tmp
    pack() { tar --sort=name --mtime=@1 --numeric-owner -f ../layer.tar "$@"; }
    pack -c --owner=0 --group=0 --exclude=home/app *; pack -r --owner=1000 --group=100 home/app; cd ..
    printf '{"architecture":"%s","os":"linux","config":%s,"rootfs":{"type":"layers","diff_ids":["sha256:%s"]},"history":[{}]}' \
        $(dpkg --print-architecture) '{"Env":["FROM_BASE=1"],"Cmd":["sh"],"Labels":{"base":"1"}}' \
        $(sha256sum <layer.tar | cut -d' ' -f1) >config.json
    echo '[{"Config":"config.json","RepoTags":["localhost:1/sandkit-base:1"],"Layers":["layer.tar"]}]' >manifest.json
    tar -cf ../base.tar manifest.json config.json layer.tar; cd ..; rm -r base"#;

/// Writes the image to `base.tar`.
pub(crate) fn write_base_image(machine: &Machine) {
    host(machine, MAKE_ARCHIVE);
}

/// A machine whose backends all know [`BASE_IMAGE`].
pub(crate) fn machine_with_base_image() -> Machine {
    let machine = Machine::new();
    write_base_image(&machine);
    machine.ok(&format!("images tag ./base.tar {BASE_IMAGE}"), None);
    machine
}
