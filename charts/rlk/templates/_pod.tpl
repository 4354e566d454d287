{{/* What the training pods and the volume pod share. It meets the `restricted` Pod Security level. */}}
{{- define "rlk.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- with .Values.user }}
  runAsUser: {{ int64 . }}
  runAsGroup: {{ int64 . }}
  fsGroup: {{ int64 . }}
  fsGroupChangePolicy: OnRootMismatch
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
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The training pod, the same for both back ends. */}}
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
  {{- include "rlk.podBasics" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ int64 .Values.graceSeconds }}
  {{- with .Values.priorityClass }}
  priorityClassName: {{ toJson . }}
  {{- end }}
  {{- if eq .Values.backend "job" }}
  restartPolicy: Never
  subdomain: {{ toJson .Release.Name }}
  {{- else if .Values.timeLimitSeconds }}
  {{- /* The operator sets no timer for its own deadline; a pod that ends makes it look. */}}
  activeDeadlineSeconds: {{ int64 .Values.timeLimitSeconds }}
  {{- end }}
  containers:
    - name: pytorch
      {{- include "rlk.containerBasics" . | nindent 6 }}
      command: [python, -m, trainer.supervisor]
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

{{- define "rlk.env" -}}
{{- $env := dict "HOME" "/tmp" "USER" "rlk" "HF_HOME" "/data/cache/huggingface" }}
{{- $_ := set $env "RLK_POD_RUN" .Release.Name }}
{{- $_ = set $env "RLK_POD_GPUS" (int64 .Values.gpusPerNode | toString) }}
{{- $_ = set $env "RLK_POD_GRACE_SECONDS" (int64 .Values.graceSeconds | toString) }}
{{- if eq .Values.backend "job" }}
{{- /* The operator injects these into a PyTorchJob. */}}
{{- $_ = set $env "PET_NNODES" (int64 .Values.nodes | toString) }}
{{- $_ = set $env "PET_NPROC_PER_NODE" (int64 .Values.procsPerNode | toString) }}
{{- $_ = set $env "PET_MASTER_ADDR" (printf "%s-0.%s" .Release.Name .Release.Name) }}
{{- $_ = set $env "PET_MASTER_PORT" "23456" -}}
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
{{- $_ := set $limits "memory" .Values.memory }}
{{- end -}}
requests: {cpu: {{ toString .Values.cpu | toJson }}, memory: {{ toJson .Values.memory }}}
limits: {{ toJson $limits }}
{{- end }}
