name: Speed report
description: Share what Quickstep gained on your card, even if it gained nothing.
title: "Speed report: MODEL on CARD"
body:
  - type: markdown
    attributes:
      value: |
        Reports from consumer cards, from Windows and with real checkpoints help most.

        Connect the **Benchmark** node like a KSampler, with Compile UNet before it, and run the workflow.
        If you sample with a guider, use **Benchmark (Advanced)**. Connect a VAE to compare the pictures too.
  - type: textarea
    id: benchmark
    attributes:
      label: Benchmark result
      description: Press **Copy Markdown** on the Benchmark node, and paste the text here.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: Status report
      description: >-
        Click the status on the Compile UNet node, press **Copy report**, and paste the text here.
        The text names your card and versions. It contains no file paths, file names or prompts.
      render: text
    validations:
      required: true
  - type: dropdown
    id: weights
    attributes:
      label: Was the checkpoint a real one?
      options:
        - A real, trained checkpoint
        - Random weights, as in Quickstep's demo and bench commands
    validations:
      required: true
  - type: textarea
    id: notes
    attributes:
      label: Notes
      description: >-
        Anything else that may matter, such as the checkpoint and its weight format, LoRAs, other packs' nodes and launch flags.
        Say so if the two pictures look different.
