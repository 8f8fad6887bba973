// The controls and the address hold the same query. Everything that is computed comes from the server.
const FIRST = "model=llama-3-8b&topology=aws-p5&nodes=4&framework=torchtitan&global_batch=256&tokens=100B";
const MAX_PINS = 8;
const PAGE = crypto.randomUUID();
const set = (id, props) => dash_clientside.set_props(id, props);
const context = () => dash_clientside.callback_context;

const kinds = new Map(), declared = new Map();  // by key: "list" or "text", and a list's own choices
const state = {query: "", number: 0, pins: [], faults: {}, usual: {}};

function writeAddress() {
  const address = new URLSearchParams(state.query);
  for (const pin of state.pins) address.append("pin", pin);
  history.replaceState(null, "", `?${address}`);
}

function setPins(pins) {
  state.pins = [...new Set(pins)].slice(-MAX_PINS);
  set("pins", {data: state.pins});
  writeAddress();
}

const choices = (key, ...others) => [...new Set([...declared.get(key), ...others.filter(Boolean)])];

window.dash_clientside = {...window.dash_clientside, page: {
  // Fills the controls: at first from the address, and then from a drop or a button.
  load(wanted, options) {
    const [controls, lists] = context().outputs_list.map(outputs => outputs.map(output => output.id));
    const given = new URLSearchParams(wanted?.query ?? (location.search || FIRST));
    if (!wanted) {
      controls.forEach(({key, kind}) => kinds.set(key, kind));
      lists.forEach(({key}, at) => declared.set(key, options[at]));
      state.pins = given.getAll("pin").slice(-MAX_PINS);
      set("pins", {data: state.pins});
    }
    const others = [...given].filter(([key]) => !kinds.has(key) && key !== "pin").map(pair => pair.join("="));
    if (others.length) given.set("set", [given.get("set") ?? [], others].flat().join(" "));
    return [
      controls.map(({key, kind}) => given.get(key) ?? (kind === "text" ? "" : null)),
      lists.map(({key}) => choices(key, given.get(key))),
    ];
  },

  ask() {
    const filled = context().inputs_list[0].filter(({value}) => value);
    const query = String(new URLSearchParams(filled.map(({id, value}) => [id.key, value])));
    if (query === state.query && state.number) return dash_clientside.no_update;
    state.query = query;
    writeAddress();
    document.body.classList.add("waiting");
    return {page: PAGE, number: ++state.number, query};
  },

  // Puts each message beside its control, and shows in an empty control the value that it was given.
  mark(marks) {
    const {faults, usual, number} = {faults: {}, usual: state.usual, ...marks};
    if (number === state.number) document.body.classList.remove("waiting");
    for (const [key, kind] of kinds) {
      if (faults[key] !== state.faults[key]) set({fault: key}, {children: faults[key] ?? ""});
      if (faults[key]) document.querySelector(`[data-key="${key}"]`).closest("details")?.setAttribute("open", "");
      if (usual[key] !== state.usual[key]) set({kind, key}, {placeholder: usual[key] ?? ""});
    }
    Object.assign(state, {faults, usual});
  },

  pin(clicks) {
    if (clicks) setPins([...state.pins, state.query]);
  },

  // A model with dimensions of its own, such as gpt:layers=24, is typed into the list's search.
  offer(typed) {
    const chosen = new URLSearchParams(state.query).get("model");
    if (typed?.includes(":")) set({kind: "list", key: "model"}, {options: choices("model", chosen, typed)});
  },

  drop(contents, names, limit) {
    if (!contents) return;
    const bytes = contents.reduce((sum, content) => sum + content.length * 3 / 4, 0);
    if (bytes > limit.bytes) set("drop-fault", {children: limit.message});
    else set("dropped", {data: Object.fromEntries(names.map((name, at) => [name, contents[at]]))});
    set("drop", {contents: null});  // so that the same file can be dropped again
  },
}};

document.addEventListener("click", ({target}) => {
  const {load, unpin, close} = target.dataset;
  if (load) set("load", {data: {query: load, after: state.number}});
  if (unpin) setPins(state.pins.filter(pin => pin !== unpin));
  if (close) set(close, {children: []});
});
