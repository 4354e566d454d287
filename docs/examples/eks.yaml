# An EKS cluster with one node of 8 H100s: `eksctl create cluster -f eks.yaml`
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig
metadata: {name: rlk, region: us-east-1}
availabilityZones: [us-east-1a, us-east-1b]
addonsConfig: {autoApplyPodIdentityAssociations: true}
addons:
  - name: eks-pod-identity-agent
  - name: aws-ebs-csi-driver
managedNodeGroups:
  - {name: system, instanceType: m6i.xlarge, desiredCapacity: 1, availabilityZones: [us-east-1a]}
  - {name: h100, instanceType: p5.48xlarge, desiredCapacity: 1, availabilityZones: [us-east-1a], volumeSize: 200}
