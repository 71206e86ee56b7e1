# Settings of the embedded Temporal server (`temporal server start-dev`).

# The server never migrates its database file, so its version is pinned. A `temporal` on PATH
# is used when its server has the same major and minor version.
conda_package: temporalio-cli==1.7.0
server_version: "1.31"

# The server has no authentication: keep it on loopback. A taken port is replaced by a free one.
ip: 127.0.0.1
port: 7233
ui_port: 8233

namespace: default
retention_days: 30

# Perdure's own store is what must survive a power cut. Open turns restart from it.
sqlite_pragmas:
  journal_mode: WAL
  synchronous: NORMAL

dynamic_config:
  # Hands an activity to the worker that scheduled it, with no trip through a task queue.
  system.enableActivityEagerExecution: true
  # At the default of 20 polls a second, every workflow task waits about 50 ms.
  history.transferProcessorMaxPollRPS: 2000
  # When steps wait for a worker, users take turns.
  matching.enableFairness: true
  # Priorities hold only within a partition, and the default four each cost polls and memory.
  matching.numTaskqueueReadPartitions: 1
  matching.numTaskqueueWritePartitions: 1
  # Listings are a quarter of the server's work. In a rush they may lag, so that turns need not.
  history.visibilityProcessorSchedulerWorkerCount: 1
  # Short histories replay quickly when a restarted worker picks up many sessions at once.
  limit.historyCount.suggestContinueAsNew: 1024
  frontend.enableServerVersionCheck: false
