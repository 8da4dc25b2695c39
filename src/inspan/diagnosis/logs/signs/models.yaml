# Signs in the model's files, its shape, its size and the flags that it was given.

terms:
  hub: |
    huggingface\.co|hf\.co|hf-mirror\.com|modelscope\.cn

signs:
  - cause: too-few-states
    seen: The cache holds fewer recurrent states than sequences may run.
    says: |
      exceeds available mamba cache|each decode sequence requires one mamba cache block
      not enough (?:space|memory) for mamba|can ?not alloc(?:ate)? mamba cache
      mamba[\w/-]{0,30}\)? state cache is too small
    survivable: true

  - cause: kv-cache-too-small
    seen: The memory left after the weights cannot hold the cache.
    says: |
      larger than the maximum number of tokens that can be stored in kv cache
      larger than the available kv cache memory
      to serve at least one request with the models+ max seq len
      no available memory for the cache blocks
      the estimated maximum model length is|decreasing max_model_len when initializing
      not enough memory\. please try to increase --mem-fraction-static
      leave no gpu memory for the kv cache
      error: (?:prefill|decode) out of memory

  - cause: gpu-out-of-memory
    seen: Another process holds part of the GPU's memory.
    says: |
      on startup is less than desired|error: free memory on device
      reduce gpu memory used by other processes
      error: the memory capacity is unbalanced
      error in memory profiling\. initial free memory

  - cause: gpu-out-of-memory
    seen: The GPU ran out of memory.
    says: |
      (?:cuda|hip) out of memory(?:\. tried| occurred)
      outofmemoryerror: (?:cuda|hip)|torch\.(?:cuda\.)?outofmemoryerror
      has a total capac\w+ of [\d.]+ gib of which|is reserved by pytorch but unallocated
      expandable_segments:true to avoid fragmentation
      (?:cuda|hip) (?:error|failure):? (?:\d+|\[\w+\]:?)? out of memory
      hiperroroutofmemory|cudaerrormemoryallocation|cuda_error_out_of_memory
      (?:cu|hip)blas_status_alloc_failed
      triton error \[(?:cuda|hip)\]: .{0,24} out of memory
      nv_err_no_memory|failed to cuda calloc|not enough gpu memory
      hsa_status_error_out_of_resources.{0,200} available free mem: \d{1,3} mb
    survivable: true

  - cause: gpu-out-of-memory
    seen: PyTorch failed to describe a failed allocation, as it does on a shared or split card.
    says: nvml_success == r internal assert failed at [\w/.]*cudacachingallocator
    confidence: likely

  - cause: host-out-of-memory
    seen: The machine or the container ran out of main memory.
    says: |
      out of memory: kill(?:ed)? process|invoked oom-killer|oom-kill:constraint
      (?:reason|status):? oomkilled|oomkilled:? true|\d/\d oomkilled
      detected \d+ oom[_-]kill event|killed by the oom killer|result oom-kill
      killed due to (?:the node running low on memory|memory pressure)
      defaultcpuallocator: (?:cant allocate|not enough) memory
      unable to mmap \d+ bytes .{0,200} cannot allocate memory
      error: too large swap space
      node was low on resource: memory
    survivable: true

  - cause: host-out-of-memory
    seen: An allocation in main memory failed.
    says: |
      \[errno 12\] cannot allocate memory|cannot allocate memory \(os error 12\)
      std::bad_alloc|[^f]memoryerror: (?:unable|cannot)
    confidence: likely
    survivable: true

  - cause: host-out-of-memory
    seen: The container's own count shows that the kernel killed a process for its memory.
    says: |
      oom_kill [1-9]
    given:
      - |
        memory\.(?:events|oom_control)
      - $died
    confidence: likely

  - cause: host-out-of-memory
    seen: A process was killed from outside, most often for want of main memory.
    says: |
      (?:exit|return) ?(?:code|status)[:=]? (?:-9|137)
      exited with (?:code|status) (?:-9|137)
      signal 9 \((?:sigkill|killed)\)
      \d killed (?:python|vllm|inspan)
      failed core proc\(s\): \{\w+: -9
    confidence: possible

  - cause: host-out-of-memory
    seen: The shell says that the process was killed, most often for want of main memory.
    says: $killed_in_silence
    confidence: possible

  - cause: heads-not-divisible
    seen: The model cannot be split evenly between this many ranks.
    says: |
      must be divisible by (?:the)? (?:tensor[_-]?parallel|[te]p_?size|tp)
      assertionerror: \d+ is not divisible by \d|assert numerator % denominator == 0
      (?:is|are) not (?:evenly)? divisible by (?:tensor|world|tp|group_?size)
      (?:is not|must (?:be)?) divisible by (?:weight quantization block|min_thread|block_\w*[nk])
      size is not aligned with the quantized weight shape
      (?:heads|experts|_size|_dim) [=(]? \d*\)? (?:is not|must be) divisible by
      parallel size \d+ is greater than the number of experts
      assert [\w.]*(?:heads|size) % [\w.]*(?:tp_size|world_size|heads) == 0
    survivable: true
    in_warnings: false

  - cause: dtype-unsupported
    seen: This GPU does not have the number format that the model needs.
    says: |
      bfloat16 is only supported on gpus with compute capability
      $no_format
      is not supported for ,? the current gpu\. min
      no compiled cutlass_\w+ for (?:a compute capability|cuda device capability)
      (?:device|platform|gpu) does not support (?:bfloat16|bf16)
      kernel requires capability \d+, current compute capability
    survivable: true
    in_warnings: false

  - cause: dtype-unsupported
    seen: The program has no code for this number format on this GPU. The card itself may have it.
    says: |
      no \w{0,2}fp[48] moe backends? (?:supports|avai)|_scaled_mm is only supported on
      (?:device|platform|gpu) does not support \w{0,2}fp[48]
      quantization is currently not supported in rocm|is not supported for quantization method
      error: (?:fp8|float8|bfloat16|bf16)\w{0,30} (?:is not|is only) supported
      not implemented for (?:float8_|bfloat16)
      failed to find a kernel that can implement the \w+ linear layer
    confidence: likely
    survivable: true
    in_warnings: false
    fix: >-
      Upgrade the server, as its checks often lag behind new cards. Otherwise use a checkpoint, a
      --dtype and a cache format that it supports on this one.

  - cause: dtype-unsupported
    seen: This model overflows in float16.
    says: |
      model type \w+ does not support float16
    fix: Pass --dtype bfloat16, or --dtype float32 on a GPU without bfloat16.

  - cause: model-unsupported
    seen: The software does not know this model's architecture.
    says: |
      are not supported for now|supported architectures: (?:dict_keys\()?\[
      the checkpoint you are trying to load has model type
      or because your version of transformers is out of date
      transformers does not recognize this architecture
      has no (?:vllm|sglang) implementation and the transformers implementation is not
      error: unsupported architectures:
      is not a registered model in the transformers library
      model with architecture \w+ is not supported yet
      transformers implementation of \w+ is not compatible with
      unknown quantization method:|tokenizer class \w+ does not exist
      unrecognized model in .{0,200} should have a model_type
      assert factor in rope_scaling|unknown rope (?:scaling)? type|keyerror:? rope_type
      unrecognized configuration class .{0,200} for this kind of automodel
    survivable: true
    in_warnings: false

  - cause: model-unsupported
    seen: The checkpoint's tensors are not those that this version expects for the model.
    says: |
      (?:tried|attempted) to load weights? (?:of size|\()
      there is no module or parameter named|weights were not initialized from checkpoint
      size mismatch for [\w.]+: copying a param|error\(s\) in loading state_dict
      assert loaded_weight\.shape
      assert param(?:_data|\.data)?\.(?:shape|size\(\)) == loaded_weight
      error\d\d-\d\d[\d:]+ \[?\w+\.py:\d+\] (?:model\.)?layers\.\d+\.[\w.]+
    confidence: likely
    survivable: true
    in_warnings: false
    fix: >-
      Upgrade the server, or use a checkpoint in a format that it supports for this model. Check
      that config.json, and its quantization_config, belong to these weights.

  - cause: model-unsupported
    seen: A GGUF file was read as a config.json, as by a version that cannot load GGUF.
    says: \.gguf is not a valid json file
    confidence: likely

  - cause: model-damaged
    seen: A weight file is cut short, or is not what its name says.
    says: |
      error while deserializing header
      header ?too ?(?:large|small)|metadata ?incomplete ?buffer|invalidheaderdeserialization
      \.json is not a valid json file|consistency check failed: file should be|gguf magic invalid
      pytorchstreamreader failed reading zip archive
      unpicklingerror: invalid load key
      cloned a repository without having git-lfs

  - cause: model-not-found
    seen: The model is gated, and the hub got no token that has access to it.
    says: |
      40[13] client error.{0,80} for url: https://$hub|is restricted\. you must
      gatedrepoerror|(?:cannot access|trying to access a) gated repo
    survivable: true

  - cause: hub-unreachable
    seen: The model hub answered with an error of its own, or could not be reached.
    says: |
      (?:5\d\d server|429 client) error:.{0,60} for url: https://[\w.-]*$hub
      (?:server error 5\d\d|client error 429).{0,60} for url https://[\w.-]*$hub
      hfhubhttperror: (?:5\d\d|429)|cas service error
      (?:error|timeout): .{0,60}host=[\w.-]*$hub
      failed to resolve $hub
    survivable: true
    in_warnings: false

  - cause: hub-unreachable
    seen: The model is not on this machine, and the hub could not be reached.
    says: couldnt connect to https://
    unless: offlinemodeisenabled|outgoing traffic has been disabled
    confidence: likely
    survivable: true
    in_warnings: false

  - cause: model-not-found
    seen: The model's files are not where the program looked.
    says: |
      repo id must (?:be in the form|use alphanumeric)
      (?:repository|revision|localentry) not found (?:error|for url)
      is not a local folder and is not a valid model identifier
      invalid repository id or local directory specified
      does not appear to have a file named
      incorrect path_or_model_id
      cant load (?:the configuration of|tokenizer for)
      cannot find any model weights with
      no supported config format found|could not detect config format
      outgoing traffic has been disabled
      error no file named [\w.,]+ found in directory
      offlinemodeisenabled: cannot reach
      cannot find an appropriate cached snapshot folder
      no such file or directory:? [\w/.-]{1,200}(?:\.safetensors|/config\.json|\.gguf)
    survivable: true
    in_warnings: false

  - cause: bad-setting
    seen: The program refused a flag.
    says: |
      error: (?:unrecognized arguments:|argument -[\w/-]+:|ambiguous option)
      error: the following arguments are required
      is greater than the derived (?:max_model_len|context_length)
      error: user-specified max_model_len|set the env var vllm_allow_long_max_model_len
      (?:pass the argument|set the option|consider setting) trust_remote_code=true
      error: invalid tool call parser|--enable-auto-tool-choice requires
    in_warnings: false
