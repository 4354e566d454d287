{{- if and (eq .Values.backend "trainjob") (not .Values.volumePod) }}
{{- /* A TrainJob cannot set a failure policy or a restart policy, so each run has a runtime of its own. */}}
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: {{ toJson .Release.Name }}
  labels:
    {{- include "rlk.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install  # Helm would otherwise create the TrainJob first, which is then refused
spec:
  mlPolicy:
    numNodes: {{ int64 .Values.nodes }}
    {{- if not .Values.port }}
    {{- /* This policy always declares port 29500, which on the host's network only one pod of a node can have. */}}
    torch: {}
    {{- end }}
  template:
    spec:
      # With no failurePolicy here, a failed Job fails the run.
      replicatedJobs:
        - name: node
          replicas: 1
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              {{- include "rlk.jobSpec" . | nindent 14 }}
{{- end }}
