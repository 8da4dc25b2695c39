# What a log says of how its run went, and of the machine and the software behind it.

terms:
  ready: |
    application startup complete|uvicorn running on http
    the server is fired up and ready to roll
    starting vllm (?:api)? server \d? on http
    init engine \(profile, create kv cache, warmup model\) took
    ready in [\d.]+ s at
  answered: |
    post /(?:v1/[a-z/]+|generate) http/[\d.]+ 200
    processed prompts: 100%
    avg generation throughput: (?:[1-9]|0\.[1-9])
    gen throughput \(token/s\): [1-9]
  died: |
    engine core initialization failed
    enginecore (?:failed to start|encountered a fatal error)
    workerproc (?:initialization failed|failed to start|hit an exception)
    engine process failed to start
    (?:async)? engine dead error
    scheduler hit an exception
    received sigquit|initialization failed\. warmup error
    engine (?:loop has died|is already dead)
    died unexpectedly
    error executing method
    exception in worker
    childfailederror
    nccl error(?::|in)
    inspan: \[
  collectives_began: |
    (?:vllm|sglang) is using nccl==
    init torch distributed begin
    comminitrank\w{0,20} comm 0x
    nccl info (?:connected all rings|channel \d\d)
    (?:reading|generating) gpu p2p access cache
  collectives_worked: |
    starting to load model
    loading (?:model weights|weights|safetensors checkpoint|pt checkpoint)
    init torch distributed ends
    load weight (?:begin|end)|model loading took
    gpu kv cache size:|# (?:gpu|cuda|rocm) blocks:|kv cache is allocated
    capturing cuda ?graph
    avg bus bandwidth
    sanity check is successful|nccl is successful
  waiting: |
    no available (?:shared memory broadcast)? block found in \d+ second
    waiting for \d+ local, \d+ remote core engine proc
    waiting for output from mqllmengine
    throughput: 0\.0 tokens/s, avg generation throughput: 0\.0 tokens/s, running: [1-9]
  timed_out: |
    watchdog caught collective operation timeout
    processgroupnccls watchdog got stuck|timeout at nccl work
    there are other ranks that didnt finish loading
    watchdog timeout \(
    rpc call to \w+ timed out
    engine iteration timed out
    raychanneltimeouterror
  # What people write around a log. Libraries' own advice about hangs is worded otherwise.
  said_to_hang: |
    [^c]hangs (?:forever|indefinitely|at|during|after|here|on|with|when)
    (?:gets?|got|is|was) stuck (?:at|on|here|after|forever|during|in)
    no (?:further|more) (?:output|logs?)
  crashed: |
    traceback \(most recent call last\)
    segmentation fault|fatal python error|memory access fault by gpu
    error: (?:cuda|hip) error
  stopping: |
    shutting down fastapi http server|application shutdown complete
    sigterm received|gracefully (?:exiting|stopping)

  two_or_more: |
    (?:[2-9]|1[0-9][^\d-])
  several_ranks: |
    (?:world_size|tensor[_-]?parallel[_-]?size|tp[_-]?size|nranks|-tp)[=:]? $two_or_more
    nthread \d+ ngpus $two_or_more|process group watchdog
    worker_tp\d|tp[1-9]\]|\[rank[1-9]\]|(?:vllm|sglang) is using nccl==
  several_nodes: |
    nnodes[=:]? $two_or_more
    rayworker\w* pid=\d+, ip=
    spans across nodes
    can be spread out to 2\+ nodes
    node[_-]?rank[=:]? [1-9]
    via net/(?:socket|ib)
  gfx12: |
    [^;,]gfx120[01][^;]
    r9700
    rx 90[67]0
    rdna4
  rccl_2_27_7: |
    (?:nccl==|[nr]ccl version :?) 2\.27\.7
    librccl\.so\.1\.0\.7020[1-4]
    (?:rocm (?:version)? [:=-]?|roc-) 7\.2\.[1-4]
  blackwell: |
    rtx 50[6-9]0
    rtx pro [456]\d00
    blackwell
    capability[:=]? 12\.0
  old_nccl: |
    (?:nccl==|nccl version) 2\.(?:1\d|2[0-5]|26\.[0-2])
  other_rccl: |
    (?:nccl==|[nr]ccl version :?) 2\.(?:1\d|2[0-689]|3\d)
  amd_card: |
    gfx\d\d
    instinct mi
    radeon (?:rx|ai|pro|80)
    /dev/kfd
  rocm: |
    $amd_card
    platform rocm|rocm used to build pytorch: \d|\+rocm|/opt/rocm|rocm-?\d
  local_only: |
    (?:lo|(?:docker|br-|virbr|veth|cni|flannel|tailscale|tun|wg|zt|lxcbr)[\w.]*)
  odd_interface: |
    (?:bootstrap: using|net/socket: using \[0\]) $local_only:
  override: |
    hsa_override_gfx_version (?:[=:]|is|setto)? (\d\d?\.\d\.(?:10|12|\d))
  nvidia_card: |
    nvidia (?:geforce|rtx|[abhl]\d)|tesla [tvp]\d
  no_format: |
    type fp8\w+ not supported in this architecture|the supported fp8 dtypes are
    fp8\w* data type is not supported on cuda arch
    feature \.bf16 requires \.target sm_80
    conversion from/to f8\w+ is only supported on compute capability
