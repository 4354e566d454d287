{{- if and (eq .Values.backend "job") (not .Values.volumePod) }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "rlk.workloadMetadata" . | nindent 2 }}
spec:
  completionMode: Indexed
  completions: {{ int64 .Values.nodes }}
  parallelism: {{ int64 .Values.nodes }}
  {{- with .Values.timeLimitSeconds }}
  activeDeadlineSeconds: {{ int64 . }}
  {{- end }}
  podReplacementPolicy: Failed
  # The supervisor counts starts without progress, and exits 1 when it gives up.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: pytorch, operator: In, values: [130, 137, 143]}
      - action: FailJob
        onExitCodes: {containerName: pytorch, operator: In, values: [1, 2]}
  template:
    {{- include "rlk.podTemplate" . | nindent 4 }}
{{- end }}
