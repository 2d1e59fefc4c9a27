cores: 1
scheduler: greedy
# Each job prints its own line of progress.
quiet: [rules, host, reason, progress]
