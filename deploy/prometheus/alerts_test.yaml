# For promtool test rules: each alert is quiet at first, and then fires.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'fairlead_conductor_active', values: 1x4 0x200}
      - {series: 'fairlead_service_dark{service="web"}', values: 0x4 1x200}
      - {series: 'fairlead_service_overwhelmed{service="web"}', values: 0x4 1x200}
      - {series: 'fairlead_service_forwarded{service="web"}', values: 1x4 0x200}
      - {series: 'fairlead_bgp_session_up{peer="198.51.100.1"}', values: 1x4 0x200}
      - {series: 'fairlead_bgp_session_up{peer="eth1"}', values: 1x204}
      - {series: 'fairlead_bfd_session_up{peer="eth1"}', values: 1x4 0x200}
      - {series: 'fairlead_site_agent_silent{agent="lb1"}', values: 0x4 1x200}
      - {series: 'fairlead_agent_in_touch', values: 1x4 0x200}
      - {series: 'fairlead_agent_diverged', values: 0x4 1x200}
      - {series: 'fairlead_drift_repairs_total{driver="ipvs"}', values: 0x4 1+1x200}
      - {series: 'fairlead_service_pinned_buckets{service="web"}', values: 0x4 7x200}
      - {series: 'fairlead_backend_healthy{service="web", backend="web1"}', values: 1x4 0x200}
      - {series: 'fairlead_service_stand_ins{service="web"}', values: 0x4 1x200}
      - {series: 'fairlead_service_withdrawn{service="web"}', values: 0x4 1x200}
      - {series: 'fairlead_dropped_packets_total{reason="backend_unreachable"}', values: 0x4 600+600x200}
      - {series: 'fairlead_dropped_packets_total{reason="no_service"}', values: 0+6000x200}
    alert_rule_test:
      - {alertname: FairleadBackendDown, eval_time: 3m}
      - alertname: FairleadBackendDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, service: "web", backend: "web1"}
            exp_annotations: {summary: "Backend web1 of web is down; fairlead status says why."}
      - {alertname: FairleadStandIns, eval_time: 3m}
      - alertname: FairleadStandIns
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, service: "web"}
            exp_annotations: {summary: "A balancer goes round a backend of web that is still in the table."}
      - {alertname: FairleadBalancerWithdrawn, eval_time: 3m}
      - alertname: FairleadBalancerWithdrawn
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, service: "web"}
            exp_annotations: {summary: "A balancer is cut off or stale, and turns routers away from web."}
      - {alertname: FairleadDrops, eval_time: 3m}
      - alertname: FairleadDrops
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, reason: "backend_unreachable"}
            exp_annotations: {summary: "An agent keeps dropping packets as backend_unreachable."}
      - {alertname: FairleadNoActiveConductor, eval_time: 3m}
      - alertname: FairleadNoActiveConductor
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No conductor is active, so tables cannot change, and only stand-ins cover for failed backends."}
      - {alertname: FairleadServiceDark, eval_time: 3m}
      - alertname: FairleadServiceDark
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, service: "web"}
            exp_annotations: {summary: "Service web has no healthy backend."}
      - {alertname: FairleadServiceOverwhelmed, eval_time: 3m}
      - alertname: FairleadServiceOverwhelmed
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, service: "web"}
            exp_annotations: {summary: "Most backends of web fail their checks, and are left in."}
      - {alertname: FairleadServiceNotForwarded, eval_time: 3m}
      - alertname: FairleadServiceNotForwarded
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, service: "web"}
            exp_annotations: {summary: "A balancer does not forward web; fairlead status says why."}
      - {alertname: FairleadBGPSessionDown, eval_time: 3m}
      - alertname: FairleadBGPSessionDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, peer: "198.51.100.1"}
            exp_annotations: {summary: "The BGP session with 198.51.100.1 is down."}
      - {alertname: FairleadBFDDown, eval_time: 3m}
      - alertname: FairleadBFDDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, peer: "eth1"}
            exp_annotations: {summary: "BFD with eth1 is down, so that router would be slow to drop a dead balancer."}
      - {alertname: FairleadAgentSilent, eval_time: 9m}
      - alertname: FairleadAgentSilent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, agent: "lb1"}
            exp_annotations: {summary: "Agent lb1 is silent, and changes no longer wait for it."}
      - {alertname: FairleadAgentOutOfTouch, eval_time: 9m}
      - alertname: FairleadAgentOutOfTouch
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "An agent cannot fetch or store snapshots, and forwards by its last one."}
      - {alertname: FairleadKernelDiffers, eval_time: 3m}
      - alertname: FairleadKernelDiffers
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "An agent cannot make its kernel match the snapshot."}
      - {alertname: FairleadDrift, eval_time: 5m}
      - alertname: FairleadDrift
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, driver: "ipvs"}
            exp_annotations: {summary: "Something keeps undoing the work of the ipvs driver."}
      - {alertname: FairleadBucketsPinned, eval_time: 1h}
      - alertname: FairleadBucketsPinned
        eval_time: 3h
        exp_alerts:
          - exp_labels: {severity: info, service: "web"}
            exp_annotations: {summary: "Long-lived connections keep the table of web from changing."}
  # A killed conductor exports nothing, so its series ends instead of falling to 0.
  - interval: 1m
    input_series:
      - {series: 'fairlead_conductor_active{instance="a"}', values: 1x4 stale}
    alert_rule_test:
      - {alertname: FairleadNoActiveConductor, eval_time: 4m}
      - alertname: FairleadNoActiveConductor
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No conductor is active, so tables cannot change, and only stand-ins cover for failed backends."}
  # A standby takes over from it in time.
  - interval: 1m
    input_series:
      - {series: 'fairlead_conductor_active{instance="a"}', values: 1x4 stale}
      - {series: 'fairlead_conductor_active{instance="b"}', values: 0x5 1x20}
    alert_rule_test:
      - {alertname: FairleadNoActiveConductor, eval_time: 8m}
