# A cluster file for `shardflow place` and `shardflow relaunch`, with every key.
#   shardflow place configs/clusters/racks.yaml launch --checkpoint s3://training/run

# These two hold for every host that does not give its own.
gpus_per_host: 8
gpu_memory_gb: 80  # Optional. Relaunch warns if the job would need more.

port: 29500  # The rendezvous port. This is the default.

# A plain number is GB/s in one direction. A unit may be given: 200 Gb/s counts bits, and is 25 GB/s.
bandwidth:
  inside_host: 300
  between_hosts: 200 Gb/s
  between_racks: 100 Gb/s  # Between hosts whose `rack` differs.
  # For hosts with a `topology`: the bandwidth of each kind of link. These are the defaults, and they are rough.
  # NV is one NVLink, so NV12 is 12 times as much.
  links: {NV: 25, PIX: 24, PXB: 22, PHB: 20, NODE: 18, SYS: 14}

# A host is a name, or a mapping with `name` and more keys. A name may be a list as SLURM prints it.
# The global ids in placement.json count the GPUs in this order, busy ones included.
# DeepSpeed's and SLURM's host files are written only if all names consist of letters, digits, `.`, `-` and `_`.
hosts:
  - name: gpu[01-02,07]
    rack: a  # Any label.
  - name: gpu08
    rack: b
    busy: 4-7  # GPUs that the job may not take, numbered as nvidia-smi does. A list such as [0, 1] works too.
  - name: small
    rack: b
    address: 10.0.0.6  # Where the other hosts reach it. The default is its name.
    gpus: 4
    gpu_memory_gb: 40
    # The output of `nvidia-smi topo -m` replaces `inside_host`, and gives the number of GPUs too. Give a path relative
    # to this file, or paste the text without its header line, which begins with a tab. At the top of this file,
    # `topology` holds for all hosts.
    topology: |
      GPU0  X    NV4  SYS  SYS
      GPU1  NV4  X    SYS  SYS
      GPU2  SYS  SYS  X    NV4
      GPU3  SYS  SYS  NV4  X
