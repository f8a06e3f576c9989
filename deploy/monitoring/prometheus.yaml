# Scrapes the pods of ../kubernetes. Prometheus needs the right to list and watch pods, and the Secret `manylora`
# mounted at /etc/manylora: without the key, metrics name no adapter, tenant or replica.
global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: manylora
    authorization: {credentials_file: /etc/manylora/MANYLORA_API_KEY}
    kubernetes_sd_configs:
      - role: pod
        namespaces: {own_namespace: true}
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_label_app, __meta_kubernetes_pod_container_port_name]
        regex: manylora-replica;http|manylora-picker;metrics
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
