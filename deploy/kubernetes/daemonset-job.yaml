# A training job that uses the agent of daemonset.yaml.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 10
  template:
    spec:
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120
      nodeSelector: {flashckpt: enabled}
      securityContext:
        runAsUser: 1000  # the agent's user
        runAsGroup: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: your-training-image:1.0
          command: [flashckpt, run, --standalone, --nproc-per-node=gpu, --max-restarts=3, --grace-period=100]
          args: [train.py, /checkpoints/gpt]
          env:  # while the agent is down the launcher starts a stand-in, which must find the same slots
            - {name: FLASHCKPT_RUNTIME_DIR, value: /flashckpt/run}
            - {name: FLASHCKPT_SHM_DIR, value: /flashckpt}
            - {name: FLASHCKPT_MEMORY_LIMIT, value: 60Gi}
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: flashckpt, mountPath: /flashckpt}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}  # for NCCL and the data loaders
      volumes:
        - name: flashckpt
          hostPath: {path: /dev/shm/flashckpt-1000, type: Directory}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
