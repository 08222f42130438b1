# Runs "$@" in $dir and reports its status. Run puts the settings above this line.
bb=/run/guest/busybox

# The host's own modules and module options are for another kernel.
$bb mkdir -p /lib/modules /etc/modprobe.d
$bb mount -o bind "$modules" /lib/modules
$bb mount -t tmpfs tmpfs /etc/modprobe.d
$bb ip link set lo up
$bb hostname guest
[ -z "$preload" ] || /sbin/modprobe -a $preload || exit
cd "$dir" || exit

if [ -n "$terminal" ]; then
	until { command exec 3<>/dev/hvc0; } 2>/dev/null; do $bb usleep 10000; done
	$bb stty -echo -onlcr $terminal <&3
	exec 4>&3
else
	until { port=$(echo /dev/vport*p1) && [ -c "$port" ] && command exec 3<>"$port"; } 2>/dev/null; do $bb usleep 10000; done
	# The port can be opened only once, which would break >/dev/stderr.
	$bb mkfifo /run/guest/output
	$bb cat /run/guest/output >&3 &
	exec 4>/run/guest/output
fi

# Each line from the host stands for a Ctrl-C.
while read -r _; do kill -INT "-$($bb cat /run/guest/pid)"; done <&3 &

printf '%s' "$started" >&4
# In the foreground, because a shell's background jobs ignore SIGINT.
$bb setsid $bb sh -c 'echo $$ >/run/guest/pid; exec "$@"' sh /usr/bin/env "$@" </dev/null >&4 2>&4 3>&- 4>&-
printf '%s%d\n' "$finished" $? >&4
exec $bb sleep 3600
