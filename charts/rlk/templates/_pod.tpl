{{/* What the training pods and the volume pod share. It meets the `restricted` Pod Security level. */}}
{{- define "rlk.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  seccompProfile: {type: RuntimeDefault}
  {{- with .Values.user }}
  runAsNonRoot: true
  runAsUser: {{ int64 . }}
  runAsGroup: {{ int64 . }}
  {{- /* The kubelet may change the group and mode of every file, so not unasked on an existing claim. */}}
  {{- $wanted := toString $.Values.volume.fsGroup }}
  {{- if or (eq $wanted "true") (and (ne $wanted "false") (not $.Values.volume.claim)) }}
  fsGroup: {{ int64 . }}
  fsGroupChangePolicy: OnRootMismatch
  {{- end }}
  {{- end }}
{{- with .Values.serviceAccount }}
serviceAccountName: {{ toJson . }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "rlk.containerBasics" -}}
image: {{ toJson .Values.image }}
{{- with .Values.imagePullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
securityContext:
  {{- if not .Values.user }}
  {{- /* Not for the whole pod: Kubeflow's init container would then have only its image's user, root. */}}
  runAsNonRoot: true
  {{- end }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The training pod, the same for every back end. */}}
{{- define "rlk.podTemplate" -}}
metadata:
  labels:
    {{- include "rlk.labels" . | nindent 4 }}
    app.kubernetes.io/component: trainer
  {{- /* A mesh's sidecar would keep a finished pod alive. */}}
  annotations:
    {{- range $name, $value := mergeOverwrite (dict "sidecar.istio.io/inject" "false") .Values.annotations }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
spec:
  {{- if .Values.podSpec }}
  {{- .Values.podSpec | nindent 2 }}
  {{- else }}
  {{- include "rlk.podBasics" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ int64 .Values.graceSeconds }}
  {{- with .Values.priorityClass }}
  priorityClassName: {{ toJson . }}
  {{- end }}
  {{- if eq .Values.backend "job" }}
  restartPolicy: Never
  subdomain: {{ toJson .Release.Name }}
  {{- else if eq .Values.backend "trainjob" }}
  restartPolicy: Never
  {{- else if .Values.timeLimitSeconds }}
  {{- /* The operator sets no timer for its own deadline; a pod that ends makes it look. */}}
  activeDeadlineSeconds: {{ int64 .Values.timeLimitSeconds }}
  {{- end }}
  {{- if .Values.vllm.servers }}
  initContainers:
    {{- range $number := until (int .Values.vllm.servers) }}
    {{- include "rlk.vllm" (dict "root" $ "number" $number) | nindent 4 }}
    {{- end }}
  {{- end }}
  containers:
    - name: {{ include "rlk.container" . }}
      {{- include "rlk.containerBasics" . | nindent 6 }}
      command: [python, -m, trainer.supervisor]
      {{- if and .Values.port (eq .Values.backend "pytorchjob") }}
      {{- /* Without a port of this name, the operator adds 23456. */}}
      ports: [{name: pytorchjob-port, containerPort: {{ int64 .Values.port }}}]
      {{- end }}
      env:
        {{- include "rlk.env" . | nindent 8 }}
      resources:
        {{- include "rlk.resources" . | nindent 8 }}
      volumeMounts:
        - {name: job, mountPath: /etc/rlk, readOnly: true}
        - {name: data, mountPath: /data}
        - {name: shm, mountPath: /dev/shm}
        - {name: tmp, mountPath: /tmp}
        {{- range .Values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: job
      configMap:
        name: {{ include "rlk.configMap" . | toJson }}
        items:
          - {key: job.yaml, path: job.yaml}
          - {key: launch.json, path: launch.json}
          {{- range $path, $_ := .Values.files }}
          - {key: {{ include "rlk.fileKey" $path }}, path: {{ toJson $path }}}
          {{- end }}
    - name: data
      persistentVolumeClaim: {claimName: {{ include "rlk.claim" . | toJson }}}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ toJson .Values.sharedMemory }}}
    - name: tmp
      emptyDir: {}
    {{- range .Values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "rlk.env" -}}
{{- $env := dict "HOME" "/tmp" "USER" "rlk" "HF_HOME" "/data/cache/huggingface" }}
{{- $_ := set $env "RLK_POD_RUN" .Release.Name }}
{{- $_ = set $env "RLK_POD_GPUS" (int64 .Values.gpusPerNode | toString) }}
{{- $_ = set $env "RLK_POD_GRACE_SECONDS" (int64 .Values.graceSeconds | toString) }}
{{- /* Kubernetes counts its own deadline anew after a preemption; the supervisor counts on until a new submission. */}}
{{- $_ = set $env "RLK_SUBMISSION" (.Values.submission | default (printf "revision-%d" (int .Release.Revision))) }}
{{- with .Values.vllm.servers }}
{{- $sockets := list }}
{{- range $number := until (int .) }}
{{- $sockets = append $sockets (include "rlk.vllmSocket" $number) }}
{{- end }}
{{- $_ = set $env "RLK_VLLM_SOCKETS" (join "," $sockets) }}
{{- $_ = set $env "RLK_VLLM_GPUS" (int64 $.Values.vllm.gpus | toString) }}
{{- end }}
{{- with .Values.timeLimitSeconds }}
{{- $_ = set $env "RLK_TIME_LIMIT_SECONDS" (int64 . | toString) }}
{{- end }}
{{- if or (eq .Values.backend "job") (and .Values.port (eq .Values.backend "trainjob")) }}
{{- /* Kubeflow injects these into a PyTorchJob, and into a TrainJob whose runtime has the torch policy. */}}
{{- $_ = set $env "PET_NNODES" (int64 .Values.nodes | toString) }}
{{- $_ = set $env "PET_NPROC_PER_NODE" (include "rlk.procsPerNode" .) }}
{{- $_ = set $env "PET_MASTER_ADDR" (printf "%s%s-0.%s" .Release.Name (eq .Values.backend "job" | ternary "" "-node-0") .Release.Name) }}
{{- $_ = set $env "PET_MASTER_PORT" (.Values.port | default 23456 | int64 | toString) -}}
- name: PET_NODE_RANK
  valueFrom:
    fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
{{- end }}
{{- range $name, $value := .Values.env }}
{{- /* The kubelet expands $(NAME), and turns $$ back into $. */}}
{{- $_ = set $env $name (replace "$" "$$" $value) }}
{{- end }}
{{- range $name, $value := $env }}
- {name: {{ toJson $name }}, value: {{ quote $value }}}
{{- end }}
{{- range $name, $reference := .Values.secrets }}
- {name: {{ toJson $name }}, valueFrom: {secretKeyRef: {{ toJson $reference }}}}
{{- end }}
{{- end }}

{{- define "rlk.resources" -}}
{{- $limits := deepCopy .Values.resources }}
{{- if .Values.gpusPerNode }}
{{- $_ := set $limits .Values.gpuResource (int64 .Values.gpusPerNode) }}
{{- end }}
{{- if .Values.limitMemory }}
{{- $_ := set $limits "memory" (include "rlk.memory" .) }}
{{- end -}}
{{- $cpu := ternary (max 1 (mul 3 .Values.gpusPerNode)) .Values.cpu (eq (toString .Values.cpu) "") -}}
requests: {cpu: {{ toString $cpu | toJson }}, memory: {{ include "rlk.memory" . | toJson }}}
limits: {{ toJson $limits }}
{{- end }}

{{- define "rlk.procsPerNode" -}}
{{ .Values.procsPerNode | default .Values.gpusPerNode | default 1 | int64 }}
{{- end }}

{{- define "rlk.memory" -}}
{{ .Values.memory | default (printf "%dGi" (mul (include "rlk.procsPerNode" .) (empty .Values.gpusPerNode | ternary 2 8))) }}
{{- end }}
