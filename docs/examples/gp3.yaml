# A storage class for the disks of runs on EKS: `kubectl apply -f gp3.yaml`
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: gp3}
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
parameters: {type: gp3, iops: "4000", throughput: "1000"}
