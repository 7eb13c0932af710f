# Cases for alerts.yml. Run them with: promtool test rules alerts.test.yml
# Series have one sample a minute; "stale _x9" is a daemon that is away for ten minutes.
rule_files:
  - alerts.yml
evaluation_interval: 1m
tests:
  - name: a healthy daemon with old failures is quiet, across a restart too
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x70 0 1x70
      - series: 'mailqueued_trouble{condition="stalled"}'
        values: 0x70 stale 0x70
      - series: 'mailqueued_trouble{condition="disk_full"}'
        values: 0x70 stale 0x70
      - series: 'mailqueued_trouble{condition="relay_down"}'
        values: 0x70 stale 0x70
      - series: 'mailqueued_trouble{condition="waiting"}'
        values: 0x70 stale 0x70
      - series: 'mailqueued_trouble{condition="failed"}'
        values: 0x70 stale 0x70
      - series: 'mailqueued_trouble{condition="expired"}'
        values: 0x70 stale 0x70
      - series: 'mailqueued_relay_refusing'
        values: 0x70 stale 0x70
      - series: 'mailqueued_queue_messages{state="scheduled"}'
        values: 9x70 stale 9x70
      - series: 'mailqueued_relay_up'
        values: 1x70 stale 1x70
      - series: 'mailqueued_relay_paused'
        values: 0x70 stale 0x70
      - series: 'mailqueued_failed_total'
        values: 3x70 stale 3x70
      - series: 'mailqueued_expired_total'
        values: 2x70 stale 2x70
      - series: 'mailqueued_rejected_total{reason="disk"}'
        values: 1x70 stale 1x70
      - series: 'mailqueued_queue_messages{state="failed"}'
        values: 1x70 stale 1x70
      - series: 'mailqueued_queue_messages{state="held"}'
        values: 0x70 stale 0x70
      - series: 'mailqueued_queue_messages{state="uncertain"}'
        values: 0x70 stale 0x70
    promql_expr_test:
      - eval_time: 5m
        expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 71m
        expr: *firing
        exp_samples: []
      - eval_time: 73m
        expr: *firing
        exp_samples: []
      - eval_time: 135m
        expr: *firing
        exp_samples: []

  - name: daemon down
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x4 0x9 1x9
    promql_expr_test:
      - eval_time: 6m
        expr: *firing
        exp_samples: []
      - eval_time: 8m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDown"}', value: 1}]
      - eval_time: 16m
        expr: *firing
        exp_samples: []

  - name: no daemon is scraped
    interval: 1m
    input_series: []
    promql_expr_test:
      - eval_time: 3m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDown"}', value: 1}]

  - name: cycle stalled
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_trouble{condition="stalled"}'
        values: 0x6 2x8 0x5
    promql_expr_test:
      - eval_time: 6m
        expr: *firing
        exp_samples: []
      - eval_time: 9m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedCycleStalled"}', value: 1}]
      - eval_time: 17m
        expr: *firing
        exp_samples: []

  - name: relay down, with a restart in the outage
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_relay_up{relay="main"}'
        values: 1x4 0x2 stale 0x9 1x9
      - series: 'mailqueued_trouble{condition="relay_down"}'
        values: 0x4 2x2 stale 2x9 0x9
    promql_expr_test:
      - eval_time: 8m
        expr: &graded count by (alertname, relay, severity) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 11m
        expr: *graded
        exp_samples: [{labels: '{alertname="MailqueuedRelayDown", relay="main", severity="critical"}', value: 1}]
      - eval_time: 20m
        expr: *graded
        exp_samples: []

  - name: relay down while a spare takes its mail
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_relay_up{relay="main"}'
        values: 1x4 0x12 1x9
      - series: 'mailqueued_relay_up{relay="spare"}'
        values: 1x30
      - series: 'mailqueued_trouble{condition="relay_down"}'
        values: 0x4 1x12 0x9
    promql_expr_test:
      - eval_time: 8m
        expr: *graded
        exp_samples: []
      - eval_time: 11m
        expr: *graded
        exp_samples: [{labels: '{alertname="MailqueuedRelayDown", relay="main", severity="warning"}', value: 1}]
      - eval_time: 20m
        expr: *graded
        exp_samples: []

  - name: relay refusing everything, across a restart, then one sender only
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_relay_refusing{relay="main"}'
        values: 0x4 2x2 stale 2x4 1x4 0x9
      - series: 'mailqueued_relay_refusing{relay="spare"}'
        values: 0x30
    promql_expr_test:
      - eval_time: 5m
        expr: *graded
        exp_samples: []
      - eval_time: 6m
        expr: *graded
        exp_samples: [{labels: '{alertname="MailqueuedRelayRefusing", relay="main", severity="critical"}', value: 1}]
      - eval_time: 8m
        expr: *graded
        exp_samples: [{labels: '{alertname="MailqueuedRelayRefusing", relay="main", severity="critical"}', value: 1}]
      - eval_time: 16m
        expr: *graded
        exp_samples: [{labels: '{alertname="MailqueuedRelayRefusing", relay="main", severity="warning"}', value: 1}]
      - eval_time: 20m
        expr: *graded
        exp_samples: []

  - name: relay paused
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_relay_paused'
        values: 0x4 1x39 0x9
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples: []
      - eval_time: 36m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedRelayPaused"}', value: 1}]
      - eval_time: 46m
        expr: *firing
        exp_samples: []

  - name: mail waiting too long
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_trouble{condition="waiting"}'
        values: 0x60 1x9 0x9
    promql_expr_test:
      - eval_time: 59m
        expr: *firing
        exp_samples: []
      - eval_time: 62m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailWaiting"}', value: 1}]
      - eval_time: 72m
        expr: *firing
        exp_samples: []

  - name: uncertain mail found at a restart, until it is dealt with
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_queue_messages{state="uncertain"}'
        values: 0x4 stale 1x99 stale 1x9 0x9
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 6m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailUncertain"}', value: 1}]
      - eval_time: 106m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailUncertain"}', value: 1}]
      - eval_time: 118m
        expr: *firing
        exp_samples: []

  - name: held mail, with a restart
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_queue_messages{state="held"}'
        values: 0x4 1x2 stale 1x9 0x9
    promql_expr_test:
      - eval_time: 7m
        expr: *firing
        exp_samples: []
      - eval_time: 11m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailHeld"}', value: 1}]
      - eval_time: 20m
        expr: *firing
        exp_samples: []

  - name: refusals for other reasons are not about the disk
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_rejected_total{reason="size"}'
        values: 0+1x30
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples: []

  - name: failed mail alerts for a while
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_failed_total'
        values: 0x4 1x99
      - series: 'mailqueued_trouble{condition="failed"}'
        values: 0x4 1x59 0x39
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 5m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailFailed"}', value: 1}]
      - eval_time: 67m
        expr: *firing
        exp_samples: []

  - name: failed mail just before a restart
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_failed_total'
        values: 2x4 3 stale _x4 3x9
      - series: 'mailqueued_trouble{condition="failed"}'
        values: 0x4 1 stale _x4 1x9
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailFailed"}', value: 1}]
      - eval_time: 13m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailFailed"}', value: 1}]

  - name: failed mail between the last scrape before a restart and the first after it
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_failed_total'
        values: 2x4 stale _x4 3x9
      - series: 'mailqueued_trouble{condition="failed"}'
        values: 0x4 stale _x4 1x9
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples: []
      - eval_time: 10m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailFailed"}', value: 1}]

  - name: failed mail at either end of a three-hour stop
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_failed_total'
        values: 2x4 stale _x179 3x99
    promql_expr_test:
      - eval_time: 186m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailFailed"}', value: 1}]
      - eval_time: 247m
        expr: *firing
        exp_samples: []

  - name: expired mail alerts for a while
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_expired_total'
        values: 0x4 1x99
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 5m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailExpired"}', value: 1}]
      - eval_time: 67m
        expr: *firing
        exp_samples: []

  - name: expired mail just before a restart
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_expired_total'
        values: 2x4 3 stale _x4 3x9
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailExpired"}', value: 1}]
      - eval_time: 13m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailExpired"}', value: 1}]

  - name: expired mail between the last scrape before a restart and the first after it
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_expired_total'
        values: 2x4 stale _x4 3x9
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples: []
      - eval_time: 10m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailExpired"}', value: 1}]

  - name: expired mail at either end of a three-hour stop
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_expired_total'
        values: 2x4 stale _x179 3x99
    promql_expr_test:
      - eval_time: 186m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailExpired"}', value: 1}]
      - eval_time: 247m
        expr: *firing
        exp_samples: []

  - name: a disk refusal alerts for a while
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_rejected_total{reason="disk"}'
        values: 0x4 1x99
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 5m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDiskFull"}', value: 1}]
      - eval_time: 22m
        expr: *firing
        exp_samples: []

  - name: a disk refusal just before a restart
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_rejected_total{reason="disk"}'
        values: 2x4 3 stale _x4 3x9
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDiskFull"}', value: 1}]
      - eval_time: 13m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDiskFull"}', value: 1}]

  - name: a disk refusal between the last scrape before a restart and the first after it
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_rejected_total{reason="disk"}'
        values: 2x4 stale _x4 3x9
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples: []
      - eval_time: 10m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDiskFull"}', value: 1}]

  - name: a disk refusal at either end of a three-hour stop
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_rejected_total{reason="disk"}'
        values: 2x4 stale _x179 3x99
    promql_expr_test:
      - eval_time: 186m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDiskFull"}', value: 1}]
      - eval_time: 202m
        expr: *firing
        exp_samples: []

  - name: failed mail that has been dealt with is quiet at once
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_failed_total'
        values: 0x69 1x99
      - series: 'mailqueued_trouble{condition="failed"}'
        values: 0x69 1x4 0x94
    promql_expr_test:
      - eval_time: 72m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedMailFailed"}', value: 1}]
      - eval_time: 76m
        expr: *firing
        exp_samples: []
      - eval_time: 125m
        expr: *firing
        exp_samples: []

  - name: a disk with no room, before any mail is refused
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_rejected_total{reason="disk"}'
        values: 0x60
      - series: 'mailqueued_trouble{condition="disk_full"}'
        values: 0x4 2x29 0x9
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 30m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDiskFull"}', value: 1}]
      - eval_time: 36m
        expr: *firing
        exp_samples: []

  - name: a full disk that refuses mail is one alert
    interval: 1m
    input_series:
      - series: 'up{job="mailqueued"}'
        values: 1x400
      - series: 'mailqueued_rejected_total{reason="disk"}'
        values: 0+1x30
      - series: 'mailqueued_trouble{condition="disk_full"}'
        values: 2x30
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples: [{labels: '{alertname="MailqueuedDiskFull"}', value: 1}]
