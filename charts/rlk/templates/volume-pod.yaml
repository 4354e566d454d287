{{- if .Values.volumePod }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ toJson .Values.volumePod }}
  labels:
    {{- include "rlk.labels" . | nindent 4 }}
    app.kubernetes.io/component: volume
  annotations: {sidecar.istio.io/inject: "false"}
spec:
  {{- include "rlk.podBasics" . | nindent 2 }}
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: volume
      {{- include "rlk.containerBasics" . | nindent 6 }}
      # It ends by itself if the CLI is killed before it can delete it.
      command: [sleep, "21600"]
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {cpu: "1", memory: 512Mi}
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: {{ include "rlk.claim" . | toJson }}}
{{- end }}
