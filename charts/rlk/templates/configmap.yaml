{{- if not .Values.volumePod }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rlk.configMap" . | toJson }}
  labels:
    {{- include "rlk.labels" . | nindent 4 }}
immutable: true
data:
  job.yaml: {{ quote .Values.job }}
  launch.json: {{ quote .Values.launch }}
{{- with .Values.files }}
binaryData:
  {{- range $path, $content := . }}
  {{ include "rlk.fileKey" $path }}: {{ toJson $content }}
  {{- end }}
{{- end }}
{{- end }}
