// How the page's state tells its views of a change. The topics:
//
//   open                        another chat is on screen
//   chats, drafts, preferences  that store has changed, in this tab or another
//   reply                       a running reply has grown; its listeners are given the message
//   status                      the server has answered a poll, or has failed to

const target = new EventTarget();

export function on(topics, listener) {
  for (const topic of topics) target.addEventListener(topic, (event) => listener(event.detail));
}

export function emit(topic, detail) {
  target.dispatchEvent(new CustomEvent(topic, { detail }));
}
