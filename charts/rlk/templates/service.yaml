{{- if and (eq .Values.backend "job") (not .Values.volumePod) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ toJson .Release.Name }}
  labels:
    {{- include "rlk.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: {{ toJson .Release.Name }}
    app.kubernetes.io/component: trainer
  ports:
    - {name: rendezvous, port: {{ .Values.port | default 23456 | int64 }}}
{{- end }}
