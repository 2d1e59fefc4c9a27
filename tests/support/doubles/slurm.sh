#!/usr/bin/env bash
# Runs a command beside a real Slurm of two nodes. Start it in namespaces of its own:
#
#   unshare --net --uts --mount --pid --fork --kill-child --mount-proc slurm.sh FOLDER COMMAND...
#
# The nodes have a GPU each as far as Slurm knows, which is a copy of the null device.
set -euo pipefail
state=$1 && shift

ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost

mkdir -p "$state"/{etc,controller,one,two}
mount -t tmpfs -o mode=755 none /run
mungekey --create --keyfile /run/munge.key
munged --force --socket /run/munge.socket --key-file /run/munge.key --pid-file /run/munge.pid \
  --log-file /run/munge.log --seed-file /run/munge.seed

each="NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000"
cat >"$state/etc/slurm.conf" <<CONFIG
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=/run/spool-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$state/controller/log
SlurmdLogFile=$state/%n/log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MinJobAge=43200
ReturnToService=2
GresTypes=gpu
NodeName=one $each Port=17001 Features=first Gres=gpu:h100:1
NodeName=two $each Port=17002 Features=second Gres=gpu:h200-nvl:1
PartitionName=main Nodes=one,two Default=YES
CONFIG
for node in one:h100 two:h200-nvl; do
  mkdir "/run/spool-${node%:*}"
  cp -a /dev/null "/run/${node#*:}"
  echo "NodeName=${node%:*} Name=gpu Type=${node#*:} File=/run/${node#*:}"
done >"$state/etc/gres.conf"
mount --bind "$state/etc" /etc/slurm # Snakemake's plugin strips SLURM_CONF.

slurmctld
slurmd -N one
slurmd -N two
for _ in {1..100}; do
  [[ $(sinfo --noheader --Node --states idle | wc -l) == 2 ]] && break
  sleep 0.2
done
"$@"
