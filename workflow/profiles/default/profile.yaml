cores: 1
scheduler: greedy
quiet: [rules, host, reason] # Each job prints its own line of progress.
