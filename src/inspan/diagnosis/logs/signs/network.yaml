# Signs that nodes cannot find or reach each other.

terms:
  cannot_connect: |
    no route to host|network is unreachable
    connect.{0,60} (?:connection timed out|software caused connection abort)
    client socket has (?:timed out|failed to connect to any)
    client socket has failed to connect.{0,80} (?:errno: 11[03])
    gloo.{0,80} connect timeout|timed out connecting|connect\(\) timed out
    (?:failed|unable) to connect to gcs
    failed to connect to remote host: (?:timeout|fd shutdown)
  # These also follow when the other side has died.
  nobody_came: |
    timed out after \d+ seconds waiting for clients|wait timeout after \d+ms
    marked dead because the detector has missed too many heartbeats
    did not receive response from front-end process
  network_failed: |
    $cannot_connect
    $nobody_came
    connection refused|connectfullmesh failed
  failed_call: |
    (?:connect(?:ing)? to \(?|init_method=tcp://|connect \[|remote=\[?|connect: \[)
  loopback: |
    (?:127\.\d+\.\d+\.\d+|::1\])
  bridge: |
    (?:172\.17\.\d+\.\d+|192\.168\.122\.\d+|169\.254\.\d+\.\d+|fe80:)
  unplaced: |
    no available node types can fulfill resource request
    waiting for creating a placement group
    cannot provide a placement group of
  too_few: |
    number of required (?:gpu|device)s exceeds the total number of available
    world size \(\d+\) is larger than the number of available gpus
    parallel_?size \(\d+\) (?:is larger than|cannot be larger than|exceeds) .{0,24} gpus
    please set tensor_parallel_size (?:\(\d+\))? to less than max local gpu count
    not enough resources to allocate \d+
    local_world_size \(\d+\) must be less than or equal to the number of visible
    current node has no gpu available
    ray does not allocate any gpus on the driver node
  verbs_call: |
    ibv_(?:reg_mr|reg_dmabuf_mr|create_cq|create_qp)\w{0,8}
  http_client: |
    huggingface\.co.{0,20}port=443|newconnectionerror|cannot connect to host|usage data

signs:
  - cause: memlock-limit
    seen: RDMA could not pin memory.
    says: |
      $verbs_call.{0,60}(?:cannot allocate memory|errno[=:]? 12)
      failed to (?:register memory|create completion queue).{0,40} cannot allocate memory
    survivable: true

  - cause: memlock-limit
    seen: RDMA failed under a low limit on locked memory.
    says: |
      $verbs_call failed|failed to register memory|unhandled system error
    given:
      - |
        rlimit_memlock is \d+|max locked memory (?:\(kbytes, -l\))? \d
    survivable: true

  - cause: rdma-misconfigured
    seen: An RDMA connection could not be made, or its packets did not arrive.
    says: |
      ibv_(?:modify_qp|query_gid|open_device|create_ah|create_qp|alloc_pd) failed
      net/ib\w?: got completion (?:with error|from peer)
      net/ib\w?: .{0,80} try selecting nics of only one link type
      ibv_wc_retry_exc_err|transport retry counter exceeded
      failed to modify qp to rtr
      error: network ib not found
    survivable: true

  - cause: rdma-misconfigured
    seen: A collective failed after RDMA reported trouble.
    says: |
      does not support the kernel abi
      no userspace device-specific driver found
      net/ib\w?: unable to open device|no rdma devices found
      $verbs_call failed
    given:
      - |
        nccl error|ncclsystemerror|ncclinvalidusage|no rdma devices
    confidence: likely
    survivable: true

  - cause: rdma-misconfigured
    seen: NCCL was told to use RDMA alone, and found none.
    says: |
      failed to initialize any net plugin
    given:
      - |
        nccl_net (?:=|set by environment to) ib

  - cause: wrong-interface
    seen: The interface or address that was chosen is not this node's.
    says: |
      no socket interface found|net/socket: no interface found
      unable to find (?:address|interface) for:
      every node should have a unique ip address
      zmqerror: cannot assign requested address
      ss1\.ss_family == ss2\.ss_family

  - cause: wrong-interface
    seen: A rank on another node was told to connect to loopback or to a local bridge.
    says: |
      $failed_call (?:$loopback|$bridge)
    given:
      - $several_nodes
      - $network_failed
    survivable: true

  - cause: wrong-interface
    seen: The nodes could not connect, and NCCL had chosen an interface that joins none of them.
    says: |
      $odd_interface
      $calls_odd_address
      $calls_across_tunnel
      $separate_networks
    given:
      - |
        $cannot_connect
        nccl warn.{0,100} connection refused
    confidence: likely
    survivable: true

  - cause: wrong-interface
    seen: The nodes stalled, and NCCL had chosen an interface that joins none of them.
    says: $odd_interface
    given:
      - $several_nodes
      - |
        $stopped_at_first_collective
        $died
    confidence: likely
    survivable: true

  - cause: wrong-interface
    seen: A rank could not connect to an address on loopback or on a local bridge.
    says: |
      $failed_call (?:127\.0\.1\.1|$bridge).{0,80} (?:refused|route|timed out|abort)
    confidence: likely
    survivable: true

  - cause: wrong-interface
    seen: Gloo offered its peers an address that they cannot use.
    says: |
      gloo connectfullmesh failed.{0,140}(?:no error|connection refused|ss_family|family)
    confidence: likely

  - cause: wrong-interface
    seen: Gloo fell back to loopback, and its peers could not connect.
    says: |
      using the loopback address as fallback
    given:
      - |
        $cannot_connect
        connectfullmesh failed
    confidence: likely
    survivable: true

  - cause: wrong-interface
    seen: Ray has the GPUs, but no node with the address that the server asks for.
    says: $unplaced
    given:
      - $ray_has_the_gpus
      - |
        node:[\w.-]+: 0\.001
    unless: $too_few
    confidence: likely
    survivable: true

  - cause: wrong-interface
    seen: The server asks Ray for a node by an address that Ray does not know it by.
    says: $unplaced
    given:
      - $wants_unknown_node
    unless: |
      $too_few
      $ray_lacks_the_gpus
    confidence: likely
    survivable: true

  - cause: not-enough-gpus
    seen: More GPUs were asked for than exist.
    says: $too_few
    survivable: true

  - cause: not-enough-gpus
    seen: Ray could not find the GPUs that were asked for.
    says: $unplaced
    confidence: likely
    survivable: true

  - cause: peer-unreachable
    seen: A connection to another node timed out, or found no route.
    says: $cannot_connect
    unless: $http_client
    confidence: likely
    survivable: true

  - cause: peer-unreachable
    seen: NCCL or Gloo found no way to another node.
    says: |
      (?:nccl warn|so_error).{0,100} (?:no route to host|connection timed out)
    confidence: likely
    survivable: true

  - cause: peer-unreachable
    seen: Another node refused NCCL's connection, as a firewall does. Its own log may say more.
    says: |
      nccl warn.{0,100} connection refused
    given:
      - $several_nodes
    confidence: possible
    survivable: true

  - cause: peer-unreachable
    seen: Another node never answered. Its own log may say why.
    says: $nobody_came
    confidence: possible

  - cause: wrong-interface
    seen: Gloo could not connect the ranks to each other.
    says: |
      gloo connectfullmesh failed
    confidence: possible

  - cause: port-in-use
    seen: A port was already taken.
    says: |
      address already in use|eaddrinuse
      port.{0,16} is (?:not available|used by a process|already allocated)
    survivable: true
