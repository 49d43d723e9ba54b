"""ComfyUI's entry point."""

import logging

WEB_DIRECTORY = "web"


async def comfy_entrypoint():
    try:
        from .nodes import Extension
    except Exception:
        logging.exception("FouriScale and DTWSR could not load")  # ComfyUI drops the traceback
        raise
    return Extension()
