# For `ray up`, on machines that you reach by SSH. Each needs Docker, and the workers NVIDIA's container toolkit.
cluster_name: tensorrelay
# `ray up` copies this machine's token, which it makes if there is none, to every node.
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [FIRST_GPU_ADDRESS, SECOND_GPU_ADDRESS]

auth:
  # The token is mounted with this user's id, which must be the image's: 1000.
  ssh_user: ubuntu
  # The head reaches the workers with this key.
  ssh_private_key: ~/.ssh/tensorrelay

# The launcher sizes /dev/shm for the object store.
docker:
  container_name: tensorrelay
  head_image: tensorrelay:0.1.0-cpu
  worker_image: tensorrelay:0.1.0-cuda
  pull_before_run: false
  run_options:
    - --ulimit=nofile=65536:65536
    # A worker listens on one of these. A firewall must let the cluster's other machines reach them.
    - --env=TENSORRELAY_PORTS=20000-20099
  # The head keeps every kernel that a worker uses, and serves it to later workers.
  head_run_options:
    - --volume=tensorrelay-kernels:/var/cache/tensorrelay
  worker_run_options:
    - --gpus=all

# These run inside the container, so a second `ray up` restarts this cluster's Ray and no other.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
