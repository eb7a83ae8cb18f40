task: vpreid_full_small
class: !function vpreid_tasks.harness.task.VPReIDTask
vpreid:
  version: 1
  scheme: full
  benchmark: small
  prompt: @ROOT@/tasks/vpreid_full_small.j2
  crops: @ROOT@/tasks/small.crops.json
