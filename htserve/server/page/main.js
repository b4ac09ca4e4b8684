// Each view listens for the topics that it draws (events.js), so starting the page is announcing what was saved.

import "./activity.js";
import "./banner.js";
import "./chat-list.js";
import "./composer.js";
import "./memory.js";
import "./panels.js";
import "./power.js";
import "./scrolling.js";
import "./transcript.js";
import { emit } from "./events.js";
import { poll } from "./status.js";

emit("preferences");
emit("open");
poll();
