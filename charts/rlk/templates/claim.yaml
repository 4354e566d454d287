{{- if not (or .Values.volumePod .Values.volume.claim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "rlk.claim" . | toJson }}
  labels:
    {{- include "rlk.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes:
    {{- if ne .Values.volume.accessMode "auto" }}
    - {{ .Values.volume.accessMode }}
    {{- else }}
    - {{ gt (int .Values.nodes) 1 | ternary "ReadWriteMany" "ReadWriteOnce" }}
    {{- end }}
  {{- with .Values.volume.storageClass }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests: {storage: {{ toJson .Values.volume.size }}}
{{- end }}
