# For a scheduler that Snakemake has no plugin for. Copy this folder, and keep one submit command.
executor: cluster-generic
jobs: 50
local-cores: 2
retries: 2
keep-going: true
latency-wait: 60

cluster-generic-submit-cmd: >-
  sbatch --parsable --output /dev/null --partition={resources.queue:q} --gres gpu:{resources.gpu_request}
  --cpus-per-task {resources.cpus_per_task} --mem {resources.mem_mb} --time {resources.runtime}
cluster-generic-cancel-cmd: scancel

# PBS Pro, untried:
# cluster-generic-submit-cmd: >-
#   qsub -V -q {resources.queue:q} -l walltime={resources.runtime}:00
#   -l select=1:ncpus={resources.cpus_per_task}:ngpus={resources.gpu_count}:mem={resources.mem_mb}mb
# cluster-generic-cancel-cmd: qdel

# LSF, untried:
# cluster-generic-submit-cmd: >-
#   bsub -q {resources.queue:q} -W {resources.runtime} -n {resources.cpus_per_task}
#   -R "span[hosts=1] rusage[mem={resources.mem_mb}MB,ngpus_physical={resources.gpu_count}]"

# Without a status command, Snakemake does not notice a job that the scheduler kills.
# cluster-generic-status-cmd: a script that prints success, failed or running for a job id
