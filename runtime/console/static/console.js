import { openLabelling } from "./label.js";
import { watchLive } from "./live.js";
import { watchModels } from "./models.js";
import { ask, attempt, byId } from "./page.js";

attempt("start", async () => {
  const about = await ask("about");
  const tabs = about.vehicle ? ["live", "label", "models"] : ["label"];

  function show() {
    const wanted = tabs.find((tab) => location.hash === `#${tab}`) ?? tabs[0];
    for (const link of document.querySelectorAll("nav a")) {
      const tab = link.hash.slice(1);
      link.hidden = !tabs.includes(tab);
      link.ariaCurrent = tab === wanted;
      byId(tab).hidden = tab !== wanted;
    }
    if (wanted === "label") openLabelling();
  }

  addEventListener("hashchange", show);
  show();
  if (about.vehicle) {
    watchLive(about.timeline_s);
    watchModels();
  }
});
