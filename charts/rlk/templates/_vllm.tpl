{{/* A server's control routes take no login, so it has no port: only a socket in the pod's own /tmp. */}}
{{- define "rlk.vllmSocket" -}}
/tmp/vllm-{{ . }}.sock
{{- end }}

{{/* One vLLM server. As an init container that restarts, it starts before the trainer and ends after it. */}}
{{- define "rlk.vllm" -}}
{{- $values := .root.Values -}}
- name: vllm-{{ .number }}
  restartPolicy: Always
  {{- include "rlk.containerBasics" (dict "Values" (merge (dict "image" $values.vllm.image) $values)) | nindent 2 }}
  command: [python3, -Ic, {{ .root.Files.Get "vllm_keeper.py" | toJson }}, {{ include "rlk.vllmSocket" .number }}]
  env:
    {{- $env := dict "HOME" "/tmp" "USER" "rlk" "VLLM_CACHE_ROOT" "/data/cache/vllm" }}
    {{- /* NCCL would take the trainer for a process of its own host, and look for GPUs that it cannot see. */}}
    {{- $_ := set $env "NCCL_HOSTID" (printf "vllm-%d" (int .number)) }}
    {{- range $name, $value := $values.env }}
    {{- $_ := set $env $name (replace "$" "$$" $value) }}
    {{- end }}
    {{- range $name, $value := $env }}
    - {name: {{ toJson $name }}, value: {{ quote $value }}}
    {{- end }}
  resources:
    requests: {cpu: {{ toJson $values.vllm.cpu }}, memory: {{ toJson $values.vllm.memory }}}
    {{- with $values.vllm.gpus }}
    limits: { {{- toJson $values.gpuResource }}: {{ int64 . }}}
    {{- end }}
  volumeMounts:
    - {name: data, mountPath: /data}
    - {name: shm, mountPath: /dev/shm}
    - {name: tmp, mountPath: /tmp}
{{- end }}
