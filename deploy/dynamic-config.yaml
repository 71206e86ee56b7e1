# The embedded server's values, which temporal-dev.yaml explains.
system.enableActivityEagerExecution: [{value: true}]
history.transferProcessorMaxPollRPS: [{value: 2000}]
limit.historyCount.suggestContinueAsNew: [{value: 1024}]
frontend.enableServerVersionCheck: [{value: false}]

# One person's backlog does not hold up another's turn.
matching.enableFairness: [{value: true}]
# Priorities hold only within a partition.
matching.numTaskqueueReadPartitions: [{value: 1}]
matching.numTaskqueueWritePartitions: [{value: 1}]
