// The page works without this. It adds tabs for the episodes, and a slider for their frames.
const element = (name, properties) => Object.assign(document.createElement(name), properties);

for (const frames of document.querySelectorAll(".playing")) {
  const steps = frames.dataset.steps.split(",");
  const [animation] = frames.getAnimations();
  const perFrame = animation.effect.getTiming().duration / steps.length;
  const button = element("button", { textContent: "Pause" });
  const slider = element("input", { type: "range", min: 0, max: steps.length - 1, value: 0, ariaLabel: "Frame" });
  const label = element("output", { textContent: "step 0" });
  let isPlaying = true;
  const show = () => {
    frames.style.backgroundPosition = `0 ${(100 * slider.value) / Math.max(1, steps.length - 1)}%`;
    label.textContent = `step ${steps[slider.value]}`;
    button.textContent = isPlaying ? "Pause" : "Play";
  };
  frames.classList.remove("playing");
  setInterval(() => isPlaying && ((slider.value = (Number(slider.value) + 1) % steps.length), show()), perFrame);
  button.onclick = () => ((isPlaying = !isPlaying), show());
  slider.oninput = () => ((isPlaying = false), show());
  const controls = element("div", { className: "controls" });
  controls.append(button, slider, label);
  frames.after(controls);
}

const panels = [...document.querySelectorAll("[data-tab]")];
const tabs = panels.map((panel) => element("button", { textContent: panel.dataset.tab }));
const choose = (chosen) =>
  panels.forEach((panel, number) => {
    panel.hidden = number !== chosen;
    tabs[number].ariaPressed = number === chosen;
  });
if (panels.length) {
  const bar = element("nav");
  tabs.forEach((tab, number) => ((tab.onclick = () => choose(number)), bar.append(tab)));
  panels[0].before(bar);
  choose(0);
}
