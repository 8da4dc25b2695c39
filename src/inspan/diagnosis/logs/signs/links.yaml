# Signs that the GPUs of one machine cannot work together.

terms:
  no_atomics: |
    pcie atomics not enabled
    pcie atomic ops is not supported
  illegal_state: |
    the operation cannot be performed in the present state|hiperrorillegalstate
  peer_direct: |
    via p2p/|missing iommu=pt|acsctl: srcvalid\+
  peers_off: |
    nccl_p2p_disable set by environment to 1
  # How people say that a variable cures the fault.
  works_with: |
    (?:works?|starts?|runs?|fixed|fine|ok) (?:fine|only)? (?:with|by|if|when) (?:i set|setting)?
    without|unless|workaround:?
  cures_it: |
    ,? (?:it)? (?:works|starts|fixes|unblocks|helps|makes it|solves|resolves)

signs:
  - cause: pcie-atomics-missing
    seen: HIP refused a kernel that needs PCIe atomics.
    says: |
      pcie atomics not enabled, hostcall not supported

  - cause: pcie-atomics-missing
    seen: HIP refused a kernel, and the driver says that the slot has no PCIe atomics.
    says: $illegal_state
    given:
      - $no_atomics

  - cause: pcie-atomics-missing
    seen: HIP refused to launch a kernel, as it does without PCIe atomics.
    says: $illegal_state
    given:
      - |
        $rocm
        hip (?:failure|error)
    confidence: likely

  - cause: pcie-atomics-missing
    seen: The driver left out a card whose slot has no PCIe atomics.
    says: |
      pci rejects atomics
    survivable: true

  - cause: p2p-broken
    seen: ROCm could not share GPU memory between processes.
    says: |
      hipipc(?:get|open)memhandle.{0,60}(?:fail|invalid)|failed to create memory for ipc
    survivable: true
    fix: >-
      Set HSA_ENABLE_IPC_MODE_LEGACY=0, or 1 if it is 0 now: the legacy mode needs AMD's DKMS
      driver. Failing that, set NCCL_P2P_DISABLE=1, and for vLLM or SGLang pass
      --disable-custom-all-reduce.

  - cause: p2p-broken
    seen: One GPU could not map another's memory.
    says: |
      peer access is not supported between these two devices
      peer mapping resources exhausted
      failed to (?:peer with device|open cuda ipc handle)
      cudaipc(?:get|open)memhandle failed
      transport/p2p\.cc:\d+ nccl warn (?:cuda|hip) failure \d* (?:invalid|mapping|oper)
    survivable: true

  - cause: p2p-broken
    seen: The IOMMU blocked a transfer while the ranks stood still.
    says: |
      amd-vi: event logged \[io_page_fault|dmar: \[dma (?:write|read)
    given:
      - $several_ranks
    confidence: likely
    survivable: true

  - cause: collective-library-bug
    seen: The ranks stalled with no error, on gfx12 cards with an RCCL that is known to do so.
    says: $stalled
    given:
      - $gfx12
      - $rccl_2_27_7
      - $several_ranks
    confidence: likely

  - cause: collective-library-bug
    seen: The log ends at the first collective, on gfx12 cards with an RCCL that is known to hang.
    says: $stopped_at_first_collective
    given:
      - $gfx12
      - $rccl_2_27_7
    confidence: likely

  - cause: collective-library-bug
    seen: The ranks stall unless the library is kept to its Simple protocol.
    says: |
      $works_with nccl_proto=simple
      nccl_proto=simple $cures_it
    given:
      - $stalled
    confidence: likely

  - cause: collective-library-bug
    seen: The log ends during the start, on gfx12 cards with an RCCL that is known to hang.
    says: $stopped_before_ready
    given:
      - $gfx12
      - $rccl_2_27_7
      - $several_ranks
    unless: |
      nccl_proto (?:=|set by environment to) simple
    confidence: possible

  - cause: collective-library-bug
    seen: The ranks stalled on gfx12 cards. The log does not say which RCCL they use.
    says: $stalled
    given:
      - $gfx12
      - $several_ranks
    unless: $other_rccl
    confidence: possible

  - cause: collective-library-bug
    seen: A collective failed on a Blackwell card, with an NCCL that is too old for it.
    says: |
      nccl (?:warn cuda failure|error: unhandled cuda error)|an illegal memory access was
    given:
      - $blackwell
      - $old_nccl
      - $several_ranks
    confidence: likely
    fix: >-
      Upgrade NCCL: pip install --upgrade nvidia-nccl-cu12 (or -cu13).

  - cause: shm-too-small
    seen: There was no room in /dev/shm.
    says: |
      failed to extend /dev/shm/
      error while creating shared memory segment.{0,80} no space left
      posix_fallocate failed: no space left
      no space left on device: /(?:psm_|dev/shm)
      unable to (?:write to file </torch_|allocate shared memory)
      insufficient (?:space in /dev/shm|shared memory \(shm\))
      exceeds /dev/shm size
    survivable: true

  - cause: shm-too-small
    seen: NCCL could not make a file in /dev/shm.
    says: |
      error while creating shared memory segment
    unless: |
      shmutils\.cc:\d+ nccl warn (?:cuda|hip) failure
    survivable: true

  - cause: shm-too-small
    seen: There was no room for a block of shared memory.
    says: |
      \[errno 28\] no space left on device
    given:
      - |
        multiprocessing/(?:shared_memory|synchronize|heap)\.py|shm_broadcast\.py, line
    survivable: true

  - cause: shm-too-small
    seen: A process died of a bus error, as it does on touching shared memory that has no room.
    says: |
      bus error|sigbus|exit ?code[:=]? (?:-7|135)
    unless: |
      pcie bus error
    confidence: likely

  - cause: p2p-broken
    seen: An all-reduce that goes directly between the GPUs failed, or gave wrong sums.
    says: |
      out of bounds values: [1-9]\d* failed|cuda error [\w/.-]*custom_all_reduce\.cuh
    unless: |
      $several_nodes
      $peers_off
    confidence: possible

  - cause: p2p-broken
    seen: A test copied data directly between two GPUs, and it arrived wrong.
    says: |
      verification error @ element \d
    given:
      - |
        peer access

  - cause: p2p-broken
    seen: The ranks stall unless direct transfers between the GPUs are turned off.
    says: |
      $works_with nccl_p2p_disable=1
      nccl_p2p_disable=1 $cures_it
    given:
      - $stalled
    confidence: likely

  - cause: p2p-broken
    seen: The log ends at the first collective, which was to go directly between the GPUs.
    says: $stopped_at_first_collective
    given:
      - $peer_direct
    unless: |
      $several_nodes
      $peers_off
    confidence: possible

  - cause: p2p-broken
    seen: The log ends at the first collective between the GPUs of one machine.
    says: $stopped_at_first_collective
    given:
      - $several_ranks
    unless: |
      $several_nodes
      $peers_off
    confidence: possible

  - cause: p2p-broken
    seen: A collective timed out, and it went directly between the GPUs.
    says: $timed_out
    given:
      - $peer_direct
    unless: |
      $several_nodes
      $peers_off
      $answered
    confidence: possible
