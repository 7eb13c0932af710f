# Do not deliver these alerts through mailqueued: they fire exactly when it cannot send.
#
# mailqueued_trouble is the list that `mailqueued status` shows: 1 needs a look, 2 mail is not flowing.
# Gauges are read with last_over_time, so that the gap of a restart does not clear an alert.
# The event counters are kept in the database and carry on after a restart. Comparing one with its last
# older sample sees an event across a gap of up to a week, when the daemon no longer counts it as trouble.
groups:
  - name: mailqueued
    rules:
      - alert: MailqueuedDown
        expr: up{job="mailqueued"} == 0 or absent(up{job="mailqueued"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: mailqueued does not answer on {{ or $labels.instance "any target" }}
          action: >-
            Read the end of its log (`journalctl -u mailqueued`) and start it. Queued mail is safe on disk.
            If it is running, check metrics.listen and the scrape config.

      - alert: MailqueuedCycleStalled
        expr: max without (condition) (mailqueued_trouble{condition="stalled"}) > 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: mailqueued on {{ $labels.instance }} is running but not working through its queue
          action: >-
            Look in the log for a full disk or a database that another program keeps locked.
            If it is neither, restart the daemon.

      - alert: MailqueuedRelayDown
        expr: >-
          last_over_time(mailqueued_relay_up[5m]) == 0
          and ignoring (relay, condition) last_over_time(mailqueued_trouble{condition="relay_down"}[5m]) == 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Relay {{ $labels.relay }} is down for {{ $labels.instance }}
          action: >-
            Run `mailqueued check` to see which step fails. Waiting mail leaves by itself once the relay is back.

      - alert: MailqueuedRelayDown
        expr: >-
          last_over_time(mailqueued_relay_up[5m]) == 0
          unless ignoring (relay, condition) last_over_time(mailqueued_trouble{condition="relay_down"}[5m]) == 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Relay {{ $labels.relay }} is down for {{ $labels.instance }}, and another relay takes its mail
          action: >-
            Run `mailqueued check` to see which step fails. The relay is used again once it is back.

      - alert: MailqueuedRelayRefusing
        expr: last_over_time(mailqueued_relay_refusing[5m]) == 2
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Relay {{ $labels.relay }} refuses all mail from {{ $labels.instance }}
          action: >-
            Run `mailqueued status` for the relay's reply, and look at the account's quota and standing with
            the provider. Waiting mail leaves by itself once the relay takes one.

      - alert: MailqueuedRelayRefusing
        expr: last_over_time(mailqueued_relay_refusing[5m]) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Relay {{ $labels.relay }} refuses a sender's mail from {{ $labels.instance }}
          action: >-
            Run `mailqueued status` for the sender and the relay's reply. Have the provider allow that sender,
            or set the relay's rewrite_from. Waiting mail leaves by itself once the relay takes one.

      - alert: MailqueuedRelayPaused
        expr: last_over_time(mailqueued_relay_paused[5m]) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Relay {{ $labels.relay }} has been paused on {{ $labels.instance }} for half an hour
          action: >-
            Run `mailqueued status`. If an operator paused sending, run `mailqueued resume`.
            If the provider is throttling, lower the relay's rate or raise your quota.

      - alert: MailqueuedMailWaiting
        expr: max without (condition) (last_over_time(mailqueued_trouble{condition="waiting"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Mail has waited on {{ $labels.instance }} for more than an hour
          action: >-
            Run `mailqueued status` for the commonest errors. Fix the cause, then `mailqueued retry --state deferred`.

      # The counter speaks only after a long gap. Otherwise the alert ends once the rows are dealt with.
      - alert: MailqueuedMailFailed
        expr: >-
          max without (condition) (last_over_time(mailqueued_trouble{condition="failed"}[5m])) > 0
          or (mailqueued_failed_total > last_over_time(mailqueued_failed_total[7d] offset 1h)
          unless last_over_time(mailqueued_failed_total[15m] offset 45m))
        labels:
          severity: warning
        annotations:
          summary: Mail was given up on {{ $labels.instance }}
          action: >-
            Run `mailqueued list --state failed` for the reasons. Fix the cause, then `mailqueued retry ID`
            before queue.keep_failed runs out.

      - alert: MailqueuedMailExpired
        expr: >-
          max without (condition) (last_over_time(mailqueued_trouble{condition="expired"}[5m])) > 0
          or increase(mailqueued_expired_total[1h]) > 0
          or mailqueued_expired_total > last_over_time(mailqueued_expired_total[7d] offset 1h)
        labels:
          severity: warning
        annotations:
          summary: Failed mail was purged on {{ $labels.instance }}
          action: >-
            Run `mailqueued history --state expired` to see whose mail it was, and have the sender send it anew.

      - alert: MailqueuedMailUncertain
        expr: last_over_time(mailqueued_queue_messages{state="uncertain"}[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Mail on {{ $labels.instance }} may or may not have been delivered
          action: >-
            Run `mailqueued list --state uncertain` and look for each mail in your provider's log.
            If it arrived, `mailqueued delete ID`; if not, `mailqueued release ID`.

      - alert: MailqueuedMailHeld
        expr: last_over_time(mailqueued_queue_messages{state="held"}[5m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Mail is held on {{ $labels.instance }}
          action: >-
            Run `mailqueued list --state held` to see who or what held it, then `mailqueued release ID`
            or `mailqueued delete ID`.

      - alert: MailqueuedDiskFull
        expr: >-
          max without (condition, reason) (
            last_over_time(mailqueued_trouble{condition="disk_full"}[5m]) > 0
            or increase(mailqueued_rejected_total{reason="disk"}[15m]) > 0
            or mailqueued_rejected_total{reason="disk"}
            > last_over_time(mailqueued_rejected_total{reason="disk"}[7d] offset 15m)
          )
        labels:
          severity: critical
        annotations:
          summary: mailqueued on {{ $labels.instance }} has no disk space for new mail, or lately had none
          action: >-
            Free space on the disk that `mailqueued status` names. Refused mail is not in the queue:
            senders that do not try again, such as cron and PHP, have to send it anew.
