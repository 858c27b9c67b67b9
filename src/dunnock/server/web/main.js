import "./chat.js";
import { watchServer } from "./connection.js";
import { byId } from "./dom.js";
import { isEngineWatched } from "./engine.js";
import { sweepPictures } from "./pictures.js";
import "./pooling.js";

watchServer(() => isEngineWatched() || !byId("models").hidden);
sweepPictures();
