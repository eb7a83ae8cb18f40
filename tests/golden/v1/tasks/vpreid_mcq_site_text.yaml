task: vpreid_mcq_site_text
class: !function vpreid_tasks.harness.task.VPReIDTask
vpreid:
  version: 1
  scheme: mcq
  benchmark: site_text
  prompt: @ROOT@/tasks/vpreid_mcq_site_text.j2
  crops: @ROOT@/tasks/site.crops.json
  captions: true
