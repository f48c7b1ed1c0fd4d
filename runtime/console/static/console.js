// Starts the page, and shows the tab that its address names.

import { openBrowse } from "./browse.js";
import { openGrid } from "./grid.js";
import { openLabel } from "./label.js";
import { watchLive } from "./live.js";
import { watchModels } from "./models.js";
import { attempt, byId, clearFailures, repeat } from "./page.js";
import { about, ask, connect } from "./server.js";

const ON_OPENING = { label: openLabel, grid: openGrid, browse: openBrowse };

function show() {
  const tabs = about.vehicle ? ["live", "label", "grid", "browse", "models"] : ["label", "grid", "browse"];
  const wanted = tabs.find((tab) => location.hash.split("?")[0] === `#${tab}`) ?? tabs[0];
  for (const link of document.querySelectorAll("nav a")) {
    const tab = link.hash.slice(1);
    link.hidden = !tabs.includes(tab);
    link.ariaCurrent = String(tab === wanted);
    byId(`${tab}-tab`).hidden = tab !== wanted;
  }
  byId("correction").close();
  clearFailures();
  ON_OPENING[wanted]?.();
}

if (await attempt(connect)) {
  addEventListener("hashchange", show);
  show();
  if (about.vehicle) {
    watchLive();
    watchModels();
  } else repeat("console", 2000, () => ask("attributes"));
}
