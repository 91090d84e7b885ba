# Sends jobs to a Slurm cluster. docs/workflow.md explains it.
executor: slurm
jobs: 16
max-threads: 16
local-cores: 4
# A training that reaches its time limit saves, and goes on in a new job.
retries: 6
# A shared file system can be slow to show what a node has written.
latency-wait: 60

# As in profiles/default, which this replaces.
rerun-incomplete: true
nolock: true
rerun-triggers: [mtime]
scheduler: greedy
quiet: [host, reason]
