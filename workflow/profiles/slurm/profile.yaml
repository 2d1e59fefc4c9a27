# snakemake --profile profiles/slurm tune --configfile my-cluster.yaml
# Partitions, cards, memory and time come from the config's targets; docs/cluster.md has them.
executor: slurm
jobs: 50
local-cores: 2
retries: 2 # Each with twice the memory and time.
keep-going: true # A dead target must not stop the others.
latency-wait: 60
slurm-status-command: squeue # sacct never sees a job end where there is no accounting database.
slurm-init-seconds-before-status-checks: 10
