task: vpreid_full_site_text
class: !function vpreid_tasks.harness.task.VPReIDTask
vpreid:
  version: 1
  scheme: full
  benchmark: site_text
  prompt: @ROOT@/tasks/vpreid_full_site_text.j2
  crops: @ROOT@/tasks/site.crops.json
  captions: true
