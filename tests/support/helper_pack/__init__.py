"""A node that runs a test's Python inside a real prompt."""

JOBS = {}


class RunTestJob:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"job": ("STRING", {})}}

    def run(self, job):
        JOBS.pop(job)()
        return ()


NODE_CLASS_MAPPINGS = {"RunTestJob": RunTestJob}
