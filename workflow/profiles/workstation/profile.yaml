# One machine with several cards. Every card is used, and a lock keeps each to one job at a time.
cores: all
scheduler: greedy
keep-going: true
quiet: [rules, host, reason]
