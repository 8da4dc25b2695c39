# Signs that a kernel failed, where nothing in the machine's set-up explains it.

signs:
  - cause: gpu-memory-fault
    seen: A kernel touched memory that is not its own, or failed one of its checks.
    says: |
      an illegal memory access was enc|(?:cuda|hip) ?error ?illegal ?address
      cuda_error_illegal_address|(?:cuda|hip) error: misaligned address
      memory access fault|page not present or supervisor privilege
      hsa_status_error_memory_(?:aperture_violation|fault)
      device-side assert[^i]|assertion .{0,80} index out of bounds
    unless: probability tensor contains either
    confidence: likely

  - cause: nan-logits
    seen: The probabilities to sample from were not numbers.
    says: probability tensor contains either inf|nan (?:detected )?in (?:the)? logits
    confidence: likely
    survivable: true

  - cause: gpu-faulty
    seen: The driver reports a fault in the card itself.
    says: |
      uncorrectable (?:ecc|nvlink) error|gpu has fallen off the bus|gpu is lost
      hw exception by gpu .{0,80} gpu hang
    confidence: likely

  - cause: triton-kernel-failed
    seen: A Triton kernel needs more of the card than it has.
    says: |
      out of resource: (?:shared memory|threads|tensor memory|registers)
      hardware limit: \d+\. reducing block sizes|reducing block sizes or num_stages
    survivable: true
    in_warnings: false

  - cause: triton-kernel-failed
    seen: Triton could not compile a kernel.
    says: |
      compilationerror: at \d|triton\.compiler\.errors\.\w
      passmanager::run failed|failures have been detected while processing an mlir pass
      ptxas ?error: |internal triton ptx codegen error|failed to legalize operation
      llvm error: (?:cannot select|failed to compute parent layout)
    unless: $no_format
    confidence: likely
    survivable: true
    in_warnings: false
