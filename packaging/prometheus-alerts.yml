# Alerts for Penstock. Add this file to rule_files, and scrape each cluster as a job of its own.
# PenstockNodeDown needs that job's name to begin with "penstock".
groups:
  - name: penstock-availability
    rules:
      - alert: PenstockNodeDown
        expr: up{job=~"penstock.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          action: Check that the process runs and that http.listener can be reached, then read the node's log.

      - alert: PenstockNodeNotReady
        expr: penstock_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} runs but is not ready."
          action: Its /ready gives the reason. If it is fenced or cut off, check its path to the controllers.

      - alert: PenstockNoController
        expr: sum by (job) (penstock_active_controller) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no active controller, so no leader can be replaced."
          action: Bring back a majority of controller.quorum.voters, and check that all of them are scraped.

      - alert: PenstockBrokerDown
        expr: max by (job) (penstock_brokers{state="down"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Brokers down in {{ $labels.job }}: {{ $value }}."
          action: Find them with `penstock cluster status`. Restart them, or move their replicas with `penstock cluster drain`.

      - alert: PenstockPartitionsOffline
        expr: max by (job) (penstock_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Partitions without a leader in {{ $labels.job }}: {{ $value }}."
          action: List them with `penstock cluster status`, and start a broker that was in their ISR.

      - alert: PenstockCertificateExpiring
        expr: penstock_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate {{ $labels.subject }} in {{ $labels.location }} on {{ $labels.instance }} has under three weeks left."
          action: Replace the store's file, which the node reloads by itself. Rotate an authority as the manual shows, and remove it once it is unused.

      - alert: PenstockCertificateAboutToExpire
        expr: penstock_certificate_expiry_timestamp_seconds - time() < 2 * 86400
        labels: {severity: critical}
        annotations:
          summary: "The certificate {{ $labels.subject }} in {{ $labels.location }} on {{ $labels.instance }} has expired, or will within two days."
          action: Replace the store's file now, or new connections will fail. If it was replaced, the node's log says why it did not load.

  - name: penstock-replication
    rules:
      - alert: PenstockUnderMinIsr
        expr: sum by (job) (penstock_under_min_isr_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Partitions that refuse acks=all in {{ $labels.job }}: {{ $value }}."
          action: Bring back the replicas that `penstock cluster status` shows to be out of sync.

      - alert: PenstockUnderReplicated
        expr: sum by (job) (penstock_under_replicated_partitions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Partitions with a replica out of sync in {{ $labels.job }}: {{ $value }}."
          action: Find the follower with `penstock cluster status`, and check its disk, network and shard load.

      - alert: PenstockIsrFlapping
        expr: increase(penstock_isr_shrinks_total[5m]) > 0 and increase(penstock_isr_expansions_total[5m]) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Followers of {{ $labels.instance }} keep leaving and rejoining the ISR."
          action: Look for a follower that stalls, restarts or loses packets.

      - alert: PenstockUncleanElection
        expr: increase(penstock_unclean_leader_elections_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} took over a partition, perhaps without every committed record."
          action: Find the partition in the node's log, and tell its producers and consumers that records may be lost.

  - name: penstock-storage
    rules:
      - alert: PenstockDiskAlmostFull
        expr: penstock_disk_free_bytes / penstock_disk_size_bytes < 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} free."
          action: A full disk stops writes. Lower retention.ms or retention.bytes of the largest topics, or add space.

      - alert: PenstockDiskFilling
        expr: |
          penstock_disk_free_bytes / penstock_disk_size_bytes < 0.3
          and predict_linear(penstock_disk_free_bytes[1h], 6 * 3600) < 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} will be full within six hours."
          action: Check retention against the disks with `penstock doctor -b`, then shorten it or add space.

      - alert: PenstockLogDirHung
        expr: penstock_log_dir_hung > 0
        labels: {severity: critical}
        annotations:
          summary: "Log directory {{ $labels.dir }} on {{ $labels.instance }} hangs."
          action: Read dmesg. The directory has given up its leaderships, and returns by itself if the device answers.

      - alert: PenstockDamagedRecords
        expr: penstock_damaged_records > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Damaged offsets of {{ $labels.topic }}-{{ $labels.partition }} on {{ $labels.instance }} that are not repaired: {{ $value }}."
          action: List them with `penstock cluster status`, and start any replica that is down. The node's log says if no intact copy is left.

      - alert: PenstockDamageFound
        expr: increase(penstock_damage_found_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has found damage in its logs."
          action: Read the node's log and dmesg. If the device is failing, run `penstock cluster drain`.

      - alert: PenstockStorageErrors
        expr: increase(penstock_storage_errors_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Reads or writes of logs fail on {{ $labels.instance }}."
          action: Read the node's log and dmesg. If the device is failing, run `penstock cluster drain`.

      - alert: PenstockUploadsFailing
        expr: penstock_remote_failing_partitions > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot upload {{ $labels.topic }} to the bucket, so its disk fills."
          action: Run `penstock cluster status`, which gives the bucket's error.

      - alert: PenstockLinkStuck
        expr: penstock_link_stuck_partitions > 0 or penstock_link_problems > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }} cannot copy all that its source has."
          action: Run `penstock link status`, which gives the cause.

  - name: penstock-performance
    rules:
      - alert: PenstockShardUnresponsive
        expr: penstock_shard_responsive == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} does not answer."
          action: Look for a hung disk or a throttled cgroup. Restart the node if its /health fails too.

      - alert: PenstockShardSaturated
        expr: rate(penstock_shard_cpu_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its core."
          action: Have producers send larger batches, spread a hot topic over more partitions, or add cores.

      - alert: PenstockShardStalling
        expr: rate(penstock_shard_stalled_seconds_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is stalled {{ $value | humanizePercentage }} of the time."
          action: Run `penstock doctor` on the host, for CPU quotas, swap and dirty-page limits.

      - alert: PenstockProduceSlow
        expr: |
          histogram_quantile(0.99, sum by (job, instance, le) (
            rate(penstock_request_duration_seconds_bucket{api="Produce"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of Produce on {{ $labels.instance }} is {{ $value | humanizeDuration }}."
          action: The console's overview and the log's slow requests name the stage that takes the time.

      - alert: PenstockDescriptorsRunningOut
        expr: process_open_fds / process_max_fds > 0.9 and on (job, instance) penstock_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its descriptors."
          action: Raise its limit on open files, or find the client that leaks connections.

  - name: penstock-consumers
    rules:
      - alert: PenstockGroupFallingOutOfCache
        expr: min by (job, group) (penstock_group_cache_seconds_left > 0) < 900
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} falls out of the page cache in {{ $value | humanizeDuration }}."
          action: It reads more slowly than its topics are written. Add consumers, or find the slow one with `penstock group describe`.

      - alert: PenstockCacheHitRateLow
        expr: |
          sum by (job, instance) (rate(penstock_fetched_bytes_total{source="disk"}[5m]))
            / sum by (job, instance) (rate(penstock_fetched_bytes_total[5m])) > 0.2
          and sum by (job, instance) (rate(penstock_fetched_bytes_total{source="disk"}[5m])) > 2^20
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reads {{ $value | humanizePercentage }} of fetched bytes from the disk."
          action: Find the reader with `penstock profile cache`. Unless it is a backfill, speed it up or add memory.

      - alert: PenstockGroupLagGrowing
        expr: |
          max by (job, group, topic) (penstock_group_lag_records) > 10000
          and max by (job, group, topic) (deriv(penstock_group_lag_records[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} is {{ $value | humanize }} records behind on {{ $labels.topic }}, and losing ground."
          action: Check its members with `penstock group describe`. If it is no longer used, delete it.

      - alert: PenstockGroupFarBehind
        expr: max by (job, group, topic) (penstock_group_lag_seconds) > 900
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} has yet to read records of {{ $labels.topic }} that are {{ $value | humanizeDuration }} old."
          action: Check its members with `penstock group describe`. If it is no longer used, delete it.

      - alert: PenstockTransactionHoldsPartition
        expr: penstock_oldest_transaction_seconds > 960
        labels: {severity: warning}
        annotations:
          summary: "A transaction has held {{ $labels.topic }}-{{ $labels.partition }} back for {{ $value | humanizeDuration }}, past the usual longest timeout."
          action: Find it with `penstock txn list`, and end it with `penstock txn abort`.

      - alert: PenstockSurveyIncomplete
        expr: penstock_survey_complete == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} misses some consumer lag or cache figures, so their alerts may stay silent."
          action: The notes on its console's Cache page tell what is missing and why.
