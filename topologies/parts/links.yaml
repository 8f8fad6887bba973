# The links that a topology can name.

# Between devices: usable bandwidth of one device in each direction, over all its lanes.
# Source: the per-link figures of NCCL 2.27.7 (src/graph/topo.h, topo.cc), times the lanes of the device.
# They are NCCL's planning figures, not measurements. The lanes of nvlink1 to nvlink4 agree with published
# specifications or topology dumps of such nodes; those of nvlink5, and `reduces`, are not checked.
node:
  nvlink1: {kind: nvlink, bandwidth: 72 GB/s, lanes: 4}       # P100: 18 GB/s a lane
  nvlink2: {kind: nvlink, bandwidth: 120 GB/s, lanes: 6}      # V100: 20
  nvlink3: {kind: nvlink, bandwidth: 240 GB/s, lanes: 12}     # A100: 20
  nvlink4: {kind: nvlink, bandwidth: 370.8 GB/s, lanes: 18, reduces: true}  # H100, H200: 20.6
  nvlink5: {kind: nvlink, bandwidth: 721.8 GB/s, lanes: 18, reduces: true, switched: true}  # B200, GB200: 40.1
  # AMD's Infinity Fabric joins every pair of an MI300X board: RCCL's 48 GB/s a link (src/graph/topo.h), of 64.
  xgmi: {kind: nvlink, bandwidth: 336 GB/s, lanes: 7, switched: false}
  pcie3: {kind: pcie, bandwidth: 12 GB/s}
  pcie4: {kind: pcie, bandwidth: 24 GB/s}
  pcie5: {kind: pcie, bandwidth: 48 GB/s}
  pcie6: {kind: pcie, bandwidth: 96 GB/s}

# Between nodes: one NIC's line rate in each direction, which is the rate in the standard's name.
# InfiniBand's are for four lanes (ATGBICS, "Direct Attach InfiniBand Port Speed Overview").
# Efficiency and latency are the transport's defaults (docs/model.md) unless given here.
network:
  ethernet-1g: {transport: tcp, bandwidth: 1 Gbit/s}
  ethernet-10g: {transport: tcp, bandwidth: 10 Gbit/s}
  ethernet-25g: {transport: tcp, bandwidth: 25 Gbit/s}
  ethernet-40g: {transport: tcp, bandwidth: 40 Gbit/s}
  ethernet-50g: {transport: tcp, bandwidth: 50 Gbit/s}
  ethernet-100g: {transport: tcp, bandwidth: 100 Gbit/s}
  ethernet-200g: {transport: tcp, bandwidth: 200 Gbit/s}
  ethernet-400g: {transport: tcp, bandwidth: 400 Gbit/s}
  ethernet-800g: {transport: tcp, bandwidth: 800 Gbit/s}
  roce-25g: {transport: rdma, bandwidth: 25 Gbit/s}
  roce-40g: {transport: rdma, bandwidth: 40 Gbit/s}
  roce-50g: {transport: rdma, bandwidth: 50 Gbit/s}
  roce-100g: {transport: rdma, bandwidth: 100 Gbit/s}
  roce-200g: {transport: rdma, bandwidth: 200 Gbit/s}
  roce-400g: {transport: rdma, bandwidth: 400 Gbit/s}
  roce-800g: {transport: rdma, bandwidth: 800 Gbit/s}
  infiniband-fdr: {transport: rdma, bandwidth: 54.5 Gbit/s}   # 56.25 Gbit/s of signal, less 64b/66b coding
  infiniband-edr: {transport: rdma, bandwidth: 100 Gbit/s}
  infiniband-hdr: {transport: rdma, bandwidth: 200 Gbit/s}
  infiniband-ndr: {transport: rdma, bandwidth: 400 Gbit/s}
  infiniband-xdr: {transport: rdma, bandwidth: 800 Gbit/s}
  # These two take RDMA's defaults; no collective measured on them was at hand.
  slingshot-10: {transport: rdma, bandwidth: 100 Gbit/s}
  omni-path: {transport: rdma, bandwidth: 100 Gbit/s}
  # nccl-tests on two p4d nodes (aws-samples/aws-efa-eks@9d6557e, README) peaks at 43.8 of 50 GB/s.
  # The latency is set from the smallest all-reduces on p3dn, p4d, p4de and p5 nodes (110 to 230 us). Those of the
  # first three take as long as the Simple protocol does. AWS's plugin reports 75 us to NCCL on the p4d and later
  # (aws/aws-ofi-nccl, src/platform-aws.c).
  efa-100g:
    {transport: rdma, bandwidth: 100 Gbit/s, efficiency: 0.88, latency: 30 us, plugin_latency: 75 us, simple_only: true}
  efa-400g: {transport: rdma, bandwidth: 400 Gbit/s, efficiency: 0.88, latency: 30 us, plugin_latency: 75 us}
  # Slingshot 11 runs NCCL through the same libfabric plugin, which there reports no latency and posts each message
  # from the CPU, with no grouped receives. Its NICs hang off the CPU (sites set NCCL_NET_GDR_LEVEL=PHB), which rules
  # out LL128. The gap is fitted to NREL/ESIFHPC4@79a1402 (Kestrel) and ROCm/rccl issue 1490. Neither has an
  # all-to-all: that share is assumed, from a report of one system on which it took over twice RDMA's time.
  slingshot-11:
    {transport: rdma, bandwidth: 200 Gbit/s, message_gap: 18 us, ll128: false, all_to_all_efficiency: 0.5}
  # Google's GPUDirect over TCP, on A3 High (4 NICs) and A3 Mega (8). Payload goes between NIC and GPU memory and no
  # host thread copies it, so both count as RDMA. Algorithms and protocol are those of Google's launch scripts
  # (GoogleCloudPlatform/container-engine-accelerators). The other figures are fitted to one two-node cluster each
  # (dstackai/dstack@511c318; for TCPXO also lessizzmore/create-a3mega-ztan-fork@346b825).
  tcpx-200g:  # the host's kernel still runs TCP
    transport: rdma
    bandwidth: 200 Gbit/s
    efficiency: 0.51
    latency: 25 us
    message_gap: 55 us
    simple_only: true
    algorithms: ring
  tcpxo-200g:  # the NIC runs it
    transport: rdma
    bandwidth: 200 Gbit/s
    efficiency: 0.94
    latency: 17 us
    simple_only: true
    algorithms: [ring, tree]
