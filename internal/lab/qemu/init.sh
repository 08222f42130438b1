#!/busybox sh
# The guest's first process. The kernel's command line sets $job.
set -e
/busybox mkdir -p /bin /proc /host /changes /newroot
/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /newroot

cd /newroot
mount -o move /proc proc
mount -t sysfs sysfs sys
mount -t bpf bpf sys/fs/bpf
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
mount -t devpts devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mount -t tmpfs -o mode=755 tmpfs run
mkdir run/lock run/guest
cp /busybox run/guest/
exec switch_root /newroot /run/guest/busybox sh "$job"
