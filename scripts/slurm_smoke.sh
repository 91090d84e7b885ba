#!/usr/bin/env bash
# Starts a real one-node Slurm, runs the smoke preset on it in an empty directory, and stops it.
# With arguments, it runs that command there in place of the smoke preset.
#
# Needs root, bertc[slurm] on the PATH, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
# It has a network of its own with only loopback, so nothing can reach it, and it leaves no process behind.
set -euo pipefail

if [ $$ != 1 ]; then
  exec unshare --net --uts --pid --mount-proc --kill-child "$BASH" "$0" "$@"
fi

hostname localhost
ip link set lo up
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
trap 'exit 130' INT TERM
chmod 755 "$home"
mkdir "$home/state" "$home/spool" "$home/run"

# The node declares ample resources and a GPU that is an empty file, so that any request fits.
touch "$home/gpu0"
echo "Name=gpu File=$home/gpu0" > "$home/gres.conf"
# Snakemake's jobs do not inherit SLURM_CONF. Only this script's processes see the mount.
mount --bind "$home" /etc/slurm
cat > "$home/slurm.conf" <<CONF
ClusterName=smoke
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost CPUs=16 RealMemory=64000 Gres=gpu:1
PartitionName=smoke Nodes=localhost Default=YES
CONF

wait_until() {
  for _ in $(seq 300); do
    if "$@" 2> /dev/null; then return; fi
    sleep 0.1
  done
  tail -n 20 "$home"/*.log >&2
  echo "Slurm did not start: timed out waiting for $*" >&2
  exit 1
}
node_is_idle() { [ "$(sinfo --noheader --format=%T)" = idle ]; }

mungekey --create --keyfile "$home/munge.key"
munged --foreground --key-file "$home/munge.key" --socket "$home/munge.socket" \
  --pid-file "$home/munged.pid" --seed-file "$home/munged.seed" &> "$home/munged.log" &
wait_until test -S "$home/munge.socket"
slurmctld -D &> "$home/slurmctld.log" &
slurmd -D &> "$home/slurmd.log" &
wait_until node_is_idle

cd "$home/run"
if [ $# = 0 ]; then
  # This Slurm has no accounting storage, so sacct returns no jobs.
  set -- bertc run --preset smoke --workflow-profile slurm --slurm-status-command squeue \
    --slurm-init-seconds-before-status-checks 2 --seconds-between-status-checks 2
fi
status=0
"$@" || status=$?
squeue --states=all --sort=i --Format=JobID:7,Comment:60,State:11,TimeUsed:7,TimeLimit:12,NumCPUs:6,MinMemory:12,tres-per-job:14
[ $status = 0 ] || tail -n 20 .snakemake/slurm_logs/*/{,*/}*.log 2> /dev/null || true
exit $status
