// At the default node size, the text in the preview image would be 5 pixels high.

import { app } from "../../scripts/app.js";

const INITIAL_SIZE = [680, 720];

app.registerExtension({
  name: "FouriScale.MaskPreview",
  nodeCreated(node) {
    // A saved workflow restores its own size afterward.
    if (node.comfyClass === "LowPassMaskPreview") node.setSize(INITIAL_SIZE);
  },
});
