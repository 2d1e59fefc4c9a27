cores: 1
scheduler: greedy
quiet: [rules, host, reason] # Each job prints its own line of progress.
# All but Snakemake's source cache, which would be in a home that may not be writable.
shared-fs-usage:
  [input-output, persistence, sources, storage-local-copies, software-deployment, software-deployment-cache]
