#!/bin/bash
# Run the RDMA tests over soft-RoCE in an emulated Linux guest, which needs no RDMA card.
# The guest has no network card and sees this machine's files read-only. Its timings mean nothing.
#
#   scripts/rdma_guest.sh [PYTHON]
#
# Needs Debian on x86-64, with: qemu-system-x86 cpio kmod iproute2 libibverbs1 ibverbs-providers.
# The first run downloads Debian's kernel and BusyBox, without installing them.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
python=$(realpath --no-symlinks "${1:-$project/.venv/bin/python}")
image=${XDG_CACHE_HOME:-$HOME/.cache}/inspan/rdma-guest-v1
PATH=$PATH:/usr/sbin:/sbin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for tool in qemu-system-x86_64 cpio depmod rdma apt-get; do
  command -v $tool >/dev/null || { echo "$tool is missing: see the top of $0." >&2 && exit 1; }
done

build_image() (
  mkdir -p "$work"/{unpacked,boot/{bin,modules}} "$image" && cd "$work"
  kernel=$(apt-cache depends linux-image-amd64 | grep -m1 -oP 'Depends: linux-image-\K.*')
  apt-get download "linux-image-$kernel" busybox-static
  for package in *.deb; do dpkg --extract "$package" unpacked; done
  [[ -d unpacked/lib/modules ]] && modules=$work/unpacked || modules=$work/unpacked/usr
  depmod --basedir "$modules" "$kernel"
  cp "$(find unpacked -name busybox -type f -path '*/bin/*' -print -quit)" boot/bin/
  # Soft-RoCE does not declare that it needs crc32_generic, which some kernels have built in.
  for module in virtio_pci 9pnet_virtio 9p crc32_generic dummy ib_uverbs rdma_rxe; do
    modprobe --dirname "$modules" --set-version "$kernel" --show-depends $module || true
  done | awk '/^insmod/ && !listed[$2]++ {print $2}' >paths
  xargs cp -t boot/modules <paths
  xargs -n1 basename <paths >boot/modules/order
  cp unpacked/boot/vmlinuz-* "$image/kernel"
  tar -cf boot.tar boot && mv boot.tar "$image/"
)

[[ -f $image/boot.tar ]] || build_image
tar -xf "$image/boot.tar" -C "$work"

printf '%s\n' 'set -e' \
  'ip link set lo up' \
  'ip link add wire up type dummy' \
  'ip address add 10.78.0.1/24 dev wire' \
  'rdma link add soft type rxe netdev wire' \
  'chmod a+rw /dev/infiniband/*' \
  "cd ${project@Q}" \
  "${python@Q} -m tests.transport.rdma_checks 10.78.0.1" >"$work/boot/job"
cat >"$work/boot/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod "/modules/$module"; done
mkdir /files
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 files /files
mount -t proc none /files/proc
mount -t sysfs none /files/sys
mount -t devtmpfs none /files/dev
mount -t tmpfs none /files/run
cp /job /files/run/
ulimit -l unlimited
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run PYTHONDONTWRITEBYTECODE=1
chroot /files /bin/bash /run/job && echo "All RDMA checks passed."
poweroff -f
INIT
chmod +x "$work/boot/init"
(cd "$work/boot" && find . | cpio --create --format newc --quiet) >"$work/initrd"

timeout 600 qemu-system-x86_64 -accel tcg,thread=multi -cpu max -smp 2 -m 2048 \
  -nodefaults -nic none -display none -serial stdio -no-reboot \
  -kernel "$image/kernel" -initrd "$work/initrd" \
  -append "console=ttyS0 loglevel=3 panic=-1 mitigations=off cryptomgr.notests" \
  -virtfs local,path=/,mount_tag=files,security_model=none,readonly=on,multidevs=remap \
  </dev/null | tee "$work/log"
grep -q "All RDMA checks passed." "$work/log"
