task: vpreid_mcq_small
class: !function vpreid_tasks.harness.task.VPReIDTask
vpreid:
  version: 1
  scheme: mcq
  benchmark: small
  prompt: @ROOT@/tasks/vpreid_mcq_small.j2
  crops: @ROOT@/tasks/small.crops.json
