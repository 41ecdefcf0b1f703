-- A store at the migration `accounts`, as a crash left it. Never edit it: every later release must open it.
INSERT INTO migration (id, applied_at) VALUES
('20261225000000_initial', '2027-01-01T08:00:00.054475Z'),
('20261229000000_checksums', '2027-01-01T08:00:00.057129Z'),
('20261229120000_owners', '2027-01-01T08:00:00.058339Z'),
('20261230000000_waiting', '2027-01-01T08:00:00.059600Z'),
('20261230010000_blobs', '2027-01-01T08:00:00.062605Z'),
('20261230020000_history', '2027-01-01T08:00:00.064315Z'),
('20261230030000_compact_rows', '2027-01-01T08:00:00.066125Z'),
('20270101000000_setups', '2027-01-01T08:00:00.066987Z'),
('20270101010000_offers', '2027-01-01T08:00:00.068553Z'),
('20270101020000_background', '2027-01-01T08:00:00.069843Z'),
('20270101030000_listings', '2027-01-01T08:00:00.071324Z'),
('20270101040000_feed', '2027-01-01T08:00:00.073245Z'),
('20270101050000_accounts', '2027-01-01T08:00:00.074603Z');
INSERT INTO meta (name, value) VALUES
('state_revision', '3'),
('store_id', '738ae34d359b613b57e45d9d9753be67');
INSERT INTO event (session_id, seq, id, type, version, time, ending, data, checksum, micros) VALUES
('ses_order', 1, 'evt_63da1b57e06e20f2dc64d9c', 'created', 1, '', 0, '{"agent":"bureau","model":"scripted","directory":"/nonexistent","owner":"ada","setup":{"app":"a program","no_local_workspace":""}}', 3786985442, 1798790400096831),
('ses_order', 2, '', 'prompt.admitted', 1, '', 0, '{"id":"msg_order","text":"order","delivery":"steer"}', 3536093816, 1798790400104268),
('ses_order', 3, '', 'status', 1, '', 0, '{"status":"running"}', 857625131, 1798790400104268),
('ses_order', 4, '', 'prompt.promoted', 1, '', 0, '{"id":"msg_order"}', 2060616003, 1798790400104268),
('ses_order', 5, '', 'step.started', 1, '', 0, '{"message_id":"msg_63da1b57ea614005b2c9b9b","model":"scripted","epoch":1,"reserved":{"cost":"0.164302","tokens":16615,"input_tokens":231,"input_cost":"0.000462"}}', 1662759586, 1798790400121299),
('ses_order', 6, '', 'step.ended', 1, '', 0, '{"message_id":"msg_63da1b57ea614005b2c9b9b","finish":"tool_calls","usage":{"input_tokens":151,"output_tokens":2,"cache_read_tokens":0,"cache_write_tokens":0,"estimated_tokens":153},"cost":"0.000322"}', 3432423649, 1798790400127983),
('ses_order', 7, '', 'tool.called', 1, '', 0, '{"call_id":"call_63da1b57ed76a2789118dfa","name":"order","arguments":{},"position":0,"durable":true}', 2024530393, 1798790400127983),
('ses_order', 8, '', 'tool.started', 1, '', 0, '{"call_id":"call_63da1b57ed76a2789118dfa"}', 2313806786, 1798790400127983),
('ses_order', 9, '', 'tool.step_started', 1, '', 0, '{"call_id":"call_63da1b57ed76a2789118dfa","index":0,"name":"pay","occurrence":0}', 3942584867, 1798790400133482),
('ses_order', 10, '', 'tool.step_ended', 1, '', 0, '{"call_id":"call_63da1b57ed76a2789118dfa","index":0,"result":"pay"}', 1089748406, 1798790400135334),
('ses_order', 11, '', 'tool.step_started', 1, '', 0, '{"call_id":"call_63da1b57ed76a2789118dfa","index":1,"name":"mail","occurrence":0}', 4294191984, 1798790400136896),
('ses_order', 12, '', 'tool.step_ended', 1, '', 0, '{"call_id":"call_63da1b57ed76a2789118dfa","index":1,"error":{"type":"builtins:ValueError","message":"the mail is down"}}', 2085386394, 1798790400138279),
('ses_order', 13, '', 'tool.failed', 1, '', 0, '{"call_id":"call_63da1b57ed76a2789118dfa","error":"ValueError\nThese steps had succeeded: ''pay''.","key_offered_until":"2027-01-08T08:00:00.145791Z","detail":"ValueError: the mail is down","left":{"succeeded":["pay"],"failed":["0/mail"]}}', 3223086321, 1798790400145791),
('ses_order', 14, '', 'step.started', 1, '', 0, '{"message_id":"msg_63da1b57fe9dcbff8aadec8","model":"scripted","epoch":1,"reserved":{"cost":"0.16436","tokens":16644,"input_tokens":260,"input_cost":"0.00052"}}', 2615603608, 1798790400153184),
('ses_order', 15, '', 'step.ended', 1, '', 1, '{"message_id":"msg_63da1b57fe9dcbff8aadec8","finish":"stop","parts":[{"text":"done","type":"text"}],"usage":{"input_tokens":100,"output_tokens":10,"cache_read_tokens":0,"cache_write_tokens":0},"final":true,"cost":"0.0003"}', 2818555897, 1798790400158436),
('ses_order', 16, '', 'status', 1, '', 3, '{"status":"idle"}', 1883848053, 1798790400158436),
('ses_refund', 1, 'evt_63da1b57f8f137d6475eeb5', 'created', 1, '', 0, '{"agent":"bureau","model":"scripted","directory":"/nonexistent","owner":"ada","setup":{"app":"a program","no_local_workspace":""}}', 353173860, 1798790400161992),
('ses_refund', 2, '', 'prompt.admitted', 1, '', 0, '{"id":"msg_refund","text":"refund","delivery":"steer"}', 2486992876, 1798790400166854),
('ses_refund', 3, '', 'status', 1, '', 0, '{"status":"running"}', 3521576462, 1798790400166854),
('ses_refund', 4, '', 'prompt.promoted', 1, '', 0, '{"id":"msg_refund"}', 2225078410, 1798790400166854),
('ses_refund', 5, '', 'step.started', 1, '', 0, '{"message_id":"msg_63da1b57fb162bc85093a54","model":"scripted","epoch":1,"reserved":{"cost":"0.164304","tokens":16616,"input_tokens":232,"input_cost":"0.000464"}}', 2046276947, 1798790400180605),
('ses_refund', 6, '', 'step.ended', 1, '', 0, '{"message_id":"msg_63da1b57fb162bc85093a54","finish":"tool_calls","usage":{"input_tokens":152,"output_tokens":2,"cache_read_tokens":0,"cache_write_tokens":0,"estimated_tokens":154},"cost":"0.000324"}', 3976677707, 1798790400185925),
('ses_refund', 7, '', 'tool.called', 1, '', 0, '{"call_id":"call_63da1b57fb0beba3065e2e3","name":"refund","arguments":{},"position":0,"background":true}', 1088640202, 1798790400185925),
('ses_refund', 8, '', 'tool.started', 1, '', 0, '{"call_id":"call_63da1b57fb0beba3065e2e3"}', 3449424216, 1798790400185925),
('ses_refund', 9, '', 'child.started', 1, '', 0, '{"call_id":"call_63da1b57fb0beba3065e2e3","child_id":"ses_af6bea26a223e6d964a0063a","agent":"bureau","model":"scripted","text":"[The application calls the tool refund.]","tool":"refund","arguments":{},"background":true}', 2434238158, 1798790400185925),
('ses_refund', 10, '', 'tool.succeeded', 1, '', 0, '{"call_id":"call_63da1b57fb0beba3065e2e3","output":"Under way in the background, where it may have to wait for an approval. It has not ended, so do not say that it has. Its result will come in a later message."}', 1118354235, 1798790400185925),
('ses_af6bea26a223e6d964a0063a', 1, 'evt_63da1b57f57bd6d4b8ccf89', 'created', 1, '', 0, '{"agent":"bureau","model":"scripted","directory":"/nonexistent","owner":"ada","parent_id":"ses_refund","parent_log_id":"evt_63da1b57f8f137d6475eeb5","depth":1,"root_log_id":"evt_63da1b57f8f137d6475eeb5","setup":{"app":"a program","no_local_workspace":""}}', 2027717538, 1798790400190528),
('ses_af6bea26a223e6d964a0063a', 2, '', 'prompt.admitted', 1, '', 0, '{"id":"msg_63da1b57f09d6ce104f91df","text":"[The application calls the tool refund.]","delivery":"queue","tool":"refund","arguments":{}}', 4168522281, 1798790400190528),
('ses_af6bea26a223e6d964a0063a', 3, '', 'status', 1, '', 0, '{"status":"running"}', 3472484100, 1798790400190528),
('ses_refund', 11, '', 'step.started', 1, '', 0, '{"message_id":"msg_63da1b57f45dded58a99adf","model":"scripted","epoch":1,"reserved":{"cost":"0.164422","tokens":16675,"input_tokens":291,"input_cost":"0.000582"}}', 555328391, 1798790400199963),
('ses_refund', 12, '', 'step.ended', 1, '', 1, '{"message_id":"msg_63da1b57f45dded58a99adf","finish":"stop","parts":[{"text":"done","type":"text"}],"usage":{"input_tokens":100,"output_tokens":10,"cache_read_tokens":0,"cache_write_tokens":0},"final":true,"cost":"0.0003"}', 2366548897, 1798790400204420),
('ses_refund', 13, '', 'status', 1, '', 3, '{"status":"idle"}', 1340069606, 1798790400204420),
('ses_af6bea26a223e6d964a0063a', 4, '', 'prompt.promoted', 1, '', 0, '{"id":"msg_63da1b57f09d6ce104f91df"}', 2518990047, 1798790400207027),
('ses_af6bea26a223e6d964a0063a', 5, '', 'step.started', 1, '', 0, '{"message_id":"msg_63da1b57f034836e61a7fe2","model":"scripted","epoch":1,"direct":true}', 1081848959, 1798790400207027),
('ses_af6bea26a223e6d964a0063a', 6, '', 'step.ended', 1, '', 0, '{"message_id":"msg_63da1b57f034836e61a7fe2","finish":"tool_calls"}', 4018197157, 1798790400207027),
('ses_af6bea26a223e6d964a0063a', 7, '', 'tool.called', 1, '', 0, '{"call_id":"call_63da1b57f2e19098cb9cb5c","name":"refund","arguments":{},"position":0}', 1714148115, 1798790400207027),
('ses_af6bea26a223e6d964a0063a', 8, '', 'permission.asked', 1, '', 0, '{"id":"per_63da1b57f2e19098cb9cb5c","call_id":"call_63da1b57f2e19098cb9cb5c","tool":"refund","arguments":{},"resources":["*"]}', 301074253, 1798790400207027),
('ses_af6bea26a223e6d964a0063a', 9, '', 'status', 1, '', 0, '{"status":"waiting"}', 4068465742, 1798790400207027),
('ses_audit', 1, 'evt_63da1b57f2eef43331e3aab', 'created', 1, '', 0, '{"agent":"bureau","model":"scripted","directory":"/nonexistent","owner":"ada","setup":{"app":"a program","no_local_workspace":""}}', 1966659894, 1798790400207027),
('ses_audit', 2, '', 'prompt.admitted', 1, '', 0, '{"id":"msg_audit","text":"[The application calls the tool audit.]","delivery":"queue","tool":"audit","arguments":{"names":["one","two"]}}', 218210479, 1798790400223749),
('ses_audit', 3, '', 'status', 1, '', 0, '{"status":"running"}', 3741500473, 1798790400223749),
('ses_think', 1, 'evt_63da1b58073c8c2a976d5f2', 'created', 1, '', 0, '{"agent":"bureau","model":"scripted","directory":"/nonexistent","owner":"ada","budget":{"cost":"1"},"setup":{"app":"a program","no_local_workspace":""}}', 3579251200, 1798790400227486),
('ses_audit', 4, '', 'prompt.promoted', 1, '', 0, '{"id":"msg_audit"}', 3033196111, 1798790400227486),
('ses_audit', 5, '', 'step.started', 1, '', 0, '{"message_id":"msg_63da1b58063525502c95f1f","model":"scripted","epoch":1,"direct":true}', 3815606736, 1798790400227486),
('ses_audit', 6, '', 'step.ended', 1, '', 0, '{"message_id":"msg_63da1b58063525502c95f1f","finish":"tool_calls"}', 2252070015, 1798790400227486),
('ses_audit', 7, '', 'tool.called', 1, '', 0, '{"call_id":"call_63da1b580fd13859e1a36f3","name":"audit","arguments":{"names":["one","two"]},"position":0,"durable":true,"fingerprint":"2fc6ad5355255fbb42b29a61dd48d893"}', 415761726, 1798790400227486),
('ses_audit', 8, '', 'tool.started', 1, '', 0, '{"call_id":"call_63da1b580fd13859e1a36f3"}', 2331310438, 1798790400227486),
('ses_think', 2, '', 'prompt.admitted', 1, '', 0, '{"id":"msg_think","text":"think","delivery":"steer"}', 2903619083, 1798790400234244),
('ses_think', 3, '', 'status', 1, '', 0, '{"status":"running"}', 4078281403, 1798790400234244),
('ses_think', 4, '', 'prompt.promoted', 1, '', 0, '{"id":"msg_think"}', 2523468497, 1798790400234244),
('ses_audit', 9, '', 'tool.parked', 1, '', 0, '{"call_id":"call_63da1b580fd13859e1a36f3","kind":"child","name":"review","total":2,"concurrency":1}', 1982418141, 1798790400243693),
('ses_audit', 10, '', 'child.started', 1, '', 0, '{"call_id":"call_63da1b580fd13859e1a36f3","child_id":"ses_4755f104b2abd20c2fc71edf-0","agent":"bureau","model":"scripted","text":"[The application calls the tool review.]","tool":"review","arguments":{"name":"one"}}', 66160327, 1798790400243693),
('ses_audit', 11, '', 'child.queued', 1, '', 0, '{"call_id":"call_63da1b580fd13859e1a36f3","child_id":"ses_4755f104b2abd20c2fc71edf-1","text":"[The application calls the tool review.]","arguments":{"name":"two"}}', 318924341, 1798790400243693),
('ses_audit', 12, '', 'status', 1, '', 0, '{"status":"waiting"}', 890557524, 1798790400243693),
('ses_think', 5, '', 'step.started', 1, '', 0, '{"message_id":"msg_63da1b580e1a2eb45cf38ad","model":"scripted","epoch":1,"reserved":{"cost":"0.164302","tokens":16615,"input_tokens":231,"input_cost":"0.000462"}}', 3245602209, 1798790400243693),
('ses_4755f104b2abd20c2fc71edf-0', 1, 'evt_63da1b5807dae0575fb83cc', 'created', 1, '', 0, '{"agent":"bureau","model":"scripted","directory":"/nonexistent","owner":"ada","parent_id":"ses_audit","parent_log_id":"evt_63da1b57f2eef43331e3aab","depth":1,"root_log_id":"evt_63da1b57f2eef43331e3aab","setup":{"app":"a program","no_local_workspace":""}}', 2070067176, 1798790400250343),
('ses_4755f104b2abd20c2fc71edf-0', 2, '', 'prompt.admitted', 1, '', 0, '{"id":"msg_63da1b58042bca0dddd120a","text":"[The application calls the tool review.]","delivery":"queue","tool":"review","arguments":{"name":"one"}}', 121467269, 1798790400250343),
('ses_4755f104b2abd20c2fc71edf-0', 3, '', 'status', 1, '', 0, '{"status":"running"}', 834124652, 1798790400250343),
('ses_4755f104b2abd20c2fc71edf-0', 4, '', 'prompt.promoted', 1, '', 0, '{"id":"msg_63da1b58042bca0dddd120a"}', 496166756, 1798790400254922),
('ses_4755f104b2abd20c2fc71edf-0', 5, '', 'step.started', 1, '', 0, '{"message_id":"msg_63da1b58054cb1c170ad660","model":"scripted","epoch":1,"direct":true}', 2449469685, 1798790400254922),
('ses_4755f104b2abd20c2fc71edf-0', 6, '', 'step.ended', 1, '', 0, '{"message_id":"msg_63da1b58054cb1c170ad660","finish":"tool_calls"}', 2984533348, 1798790400254922),
('ses_4755f104b2abd20c2fc71edf-0', 7, '', 'tool.called', 1, '', 0, '{"call_id":"call_63da1b5809f980365b93dde","name":"review","arguments":{"name":"one"},"position":0,"durable":true}', 3726809594, 1798790400254922),
('ses_4755f104b2abd20c2fc71edf-0', 8, '', 'tool.started', 1, '', 0, '{"call_id":"call_63da1b5809f980365b93dde"}', 4080402678, 1798790400254922),
('ses_4755f104b2abd20c2fc71edf-0', 9, '', 'tool.parked', 1, '', 0, '{"call_id":"call_63da1b5809f980365b93dde","kind":"signal","name":"verdict"}', 214299049, 1798790400257907),
('ses_4755f104b2abd20c2fc71edf-0', 10, '', 'status', 1, '', 0, '{"status":"waiting"}', 3539436489, 1798790400257907);
INSERT INTO session (id, created_at, status, seq, owner, state, owned_by, parent_id) VALUES
('ses_order', '2027-01-01T08:00:00.096831Z', 'idle', 16, NULL, '{"id":"ses_order","agent":"bureau","model":"scripted","directory":"/nonexistent","seq":16,"usage":{"input_tokens":251,"output_tokens":12,"cache_read_tokens":0,"cache_write_tokens":0,"estimated_tokens":153},"cost":"0.000622","created_at":"2027-01-01T08:00:00.096831Z","updated_at":"2027-01-01T08:00:00.158436Z","owned_by":"ada","log_id":"evt_63da1b57e06e20f2dc64d9c","setup":{"app":"a program","no_local_workspace":""},"steps":2,"may_have_offers":true,"requests":2,"message_seq":15,"epoch":1,"claimed_seq":3,"last_write":582607956015620}', 'ada', NULL),
('ses_refund', '2027-01-01T08:00:00.161992Z', 'idle', 13, NULL, '{"id":"ses_refund","agent":"bureau","model":"scripted","directory":"/nonexistent","seq":13,"usage":{"input_tokens":252,"output_tokens":12,"cache_read_tokens":0,"cache_write_tokens":0,"estimated_tokens":154},"cost":"0.000624","created_at":"2027-01-01T08:00:00.161992Z","updated_at":"2027-01-01T08:00:00.204420Z","owned_by":"ada","children":{"queued":0,"running":1,"completed":0,"failed":0},"log_id":"evt_63da1b57f8f137d6475eeb5","setup":{"app":"a program","no_local_workspace":""},"background":[{"call_id":"call_63da1b57fb0beba3065e2e3","child_id":"ses_af6bea26a223e6d964a0063a","tool":"refund","fingerprint":"3adf5279264f9cc40f04c702fa3309f9"}],"steps":2,"requests":2,"message_seq":12,"epoch":1,"claimed_seq":3,"last_write":2175695832822863}', 'ada', NULL),
('ses_af6bea26a223e6d964a0063a', '2027-01-01T08:00:00.190528Z', 'waiting', 9, NULL, '{"id":"ses_af6bea26a223e6d964a0063a","agent":"bureau","model":"scripted","directory":"/nonexistent","status":"waiting","seq":9,"created_at":"2027-01-01T08:00:00.190528Z","updated_at":"2027-01-01T08:00:00.207027Z","owned_by":"ada","parent_id":"ses_refund","log_id":"evt_63da1b57f57bd6d4b8ccf89","setup":{"app":"a program","no_local_workspace":""},"calls":[{"id":"call_63da1b57f2e19098cb9cb5c","status":"parked","idempotency_key":"call_63da1b57f2e19098cb9cb5c","wait":{"kind":"approval","name":"per_63da1b57f2e19098cb9cb5c","resources":["*"]}}],"direct":true,"unanswered":true,"continuing":true,"steps":1,"parent_log_id":"evt_63da1b57f8f137d6475eeb5","root_log_id":"evt_63da1b57f8f137d6475eeb5","depth":1,"message_seq":6,"epoch":1,"claimed_seq":3,"last_write":4445898546937110}', 'ada', 'ses_refund'),
('ses_audit', '2027-01-01T08:00:00.207027Z', 'waiting', 12, NULL, '{"id":"ses_audit","agent":"bureau","model":"scripted","directory":"/nonexistent","status":"waiting","seq":12,"created_at":"2027-01-01T08:00:00.207027Z","updated_at":"2027-01-01T08:00:00.243693Z","owned_by":"ada","children":{"queued":1,"running":1,"completed":0,"failed":0},"log_id":"evt_63da1b57f2eef43331e3aab","setup":{"app":"a program","no_local_workspace":""},"calls":[{"id":"call_63da1b580fd13859e1a36f3","status":"parked","idempotency_key":"call_63da1b580fd13859e1a36f3","durable":true,"wait":{"kind":"child","name":"review","seq":9,"children":["ses_4755f104b2abd20c2fc71edf-0"],"is_counted":true,"queued":1,"queued_seq":11},"has_run":true,"has_acted":true,"entries":1,"fingerprints":["2fc6ad5355255fbb42b29a61dd48d893"]}],"direct":true,"unanswered":true,"continuing":true,"steps":1,"message_seq":6,"epoch":1,"claimed_seq":3,"last_write":1862923038601627}', 'ada', NULL),
('ses_think', '2027-01-01T08:00:00.227486Z', 'running', 5, 'node-eff5acf98d9c', '{"id":"ses_think","agent":"bureau","model":"scripted","directory":"/nonexistent","status":"running","seq":5,"budget":{"cost":"1"},"created_at":"2027-01-01T08:00:00.227486Z","updated_at":"2027-01-01T08:00:00.243693Z","owned_by":"ada","log_id":"evt_63da1b58073c8c2a976d5f2","setup":{"app":"a program","no_local_workspace":""},"step":{"message_id":"msg_63da1b580e1a2eb45cf38ad","model":"scripted","started_seq":5},"unanswered":true,"continuing":true,"steps":1,"requests":1,"reserved":{"cost":"0.164302","tokens":16615,"input_tokens":231,"input_cost":"0.000462"},"epoch":1,"owner":"node-eff5acf98d9c","claimed_seq":3,"last_write":1236149041934172}', 'ada', NULL),
('ses_4755f104b2abd20c2fc71edf-0', '2027-01-01T08:00:00.250343Z', 'waiting', 10, NULL, '{"id":"ses_4755f104b2abd20c2fc71edf-0","agent":"bureau","model":"scripted","directory":"/nonexistent","status":"waiting","seq":10,"created_at":"2027-01-01T08:00:00.250343Z","updated_at":"2027-01-01T08:00:00.257907Z","owned_by":"ada","parent_id":"ses_audit","log_id":"evt_63da1b5807dae0575fb83cc","setup":{"app":"a program","no_local_workspace":""},"calls":[{"id":"call_63da1b5809f980365b93dde","status":"parked","idempotency_key":"call_63da1b5809f980365b93dde","durable":true,"wait":{"kind":"signal","name":"verdict","seq":9},"has_run":true,"entries":1}],"direct":true,"unanswered":true,"continuing":true,"steps":1,"parent_log_id":"evt_63da1b57f2eef43331e3aab","root_log_id":"evt_63da1b57f2eef43331e3aab","depth":1,"message_seq":6,"epoch":1,"claimed_seq":3,"last_write":1693804526115515}', 'ada', 'ses_audit');
INSERT INTO session_input (session_id, admitted_seq, id, delivery, synthetic, state, promoted_seq, has_metadata, due_seq) VALUES
('ses_order', 2, 'msg_order', 'steer', 0, 'promoted', 4, 0, 0),
('ses_refund', 2, 'msg_refund', 'steer', 0, 'promoted', 4, 0, 0),
('ses_af6bea26a223e6d964a0063a', 2, 'msg_63da1b57f09d6ce104f91df', 'call', 0, 'promoted', 4, 0, 0),
('ses_audit', 2, 'msg_audit', 'call', 0, 'promoted', 4, 0, 0),
('ses_think', 2, 'msg_think', 'steer', 0, 'promoted', 4, 0, 0),
('ses_4755f104b2abd20c2fc71edf-0', 2, 'msg_63da1b58042bca0dddd120a', 'call', 0, 'promoted', 4, 0, 0);
INSERT INTO message (session_id, seq, id, admitted_seq, data, through_seq, model, cost) VALUES
('ses_order', 4, NULL, 2, NULL, NULL, NULL, NULL),
('ses_order', 6, 'msg_63da1b57ea614005b2c9b9b', NULL, NULL, 13, 'scripted', '0.000322'),
('ses_order', 15, 'msg_63da1b57fe9dcbff8aadec8', NULL, NULL, 0, 'scripted', '0.0003'),
('ses_refund', 4, NULL, 2, NULL, NULL, NULL, NULL),
('ses_refund', 6, 'msg_63da1b57fb162bc85093a54', NULL, NULL, 10, 'scripted', '0.000324'),
('ses_refund', 12, 'msg_63da1b57f45dded58a99adf', NULL, NULL, 0, 'scripted', '0.0003'),
('ses_af6bea26a223e6d964a0063a', 6, 'msg_63da1b57f034836e61a7fe2', NULL, NULL, 7, 'scripted', NULL),
('ses_af6bea26a223e6d964a0063a', 4, NULL, 2, NULL, NULL, NULL, NULL),
('ses_audit', 6, 'msg_63da1b58063525502c95f1f', NULL, NULL, 8, 'scripted', NULL),
('ses_audit', 4, NULL, 2, NULL, NULL, NULL, NULL),
('ses_think', 4, NULL, 2, NULL, NULL, NULL, NULL),
('ses_4755f104b2abd20c2fc71edf-0', 6, 'msg_63da1b58054cb1c170ad660', NULL, NULL, 8, 'scripted', NULL),
('ses_4755f104b2abd20c2fc71edf-0', 4, NULL, 2, NULL, NULL, NULL, NULL);
INSERT INTO permission (id, session_id, seq, asked_at, reply) VALUES
('per_63da1b57f2e19098cb9cb5c', 'ses_af6bea26a223e6d964a0063a', 8, '2027-01-01T08:00:00.207027Z', NULL);
INSERT INTO keyed_state (namespace, key, version, revision, value, owner) VALUES
('plans', 'ada', 1, 1, '"gold"', 'ada'),
('tercet.models', 'recent', 1, 3, '["scripted"]', NULL);
INSERT INTO wait (session_id, call_id, seq, since, kind) VALUES
('ses_af6bea26a223e6d964a0063a', 'call_63da1b57f2e19098cb9cb5c', 8, '2027-01-01T08:00:00.207027Z', 'approval'),
('ses_audit', 'call_63da1b580fd13859e1a36f3', 9, '2027-01-01T08:00:00.243693Z', 'child'),
('ses_4755f104b2abd20c2fc71edf-0', 'call_63da1b5809f980365b93dde', 9, '2027-01-01T08:00:00.257907Z', 'signal');
INSERT INTO unindexed (session_id, after_seq) VALUES
('ses_4755f104b2abd20c2fc71edf-0', 0),
('ses_af6bea26a223e6d964a0063a', 0),
('ses_audit', 0),
('ses_order', 0),
('ses_refund', 0),
('ses_think', 0);
INSERT INTO offer (tree, key, fingerprint, session_id, call_id, seq, cause, until) VALUES
('evt_63da1b57e06e20f2dc64d9c', 'call_63da1b57ed76a2789118dfa', '14499965407630956f4ab51baf0909f0', 'ses_order', 'call_63da1b57ed76a2789118dfa', 6, 'unfinished', '2027-01-08T08:00:00.145791Z');
INSERT INTO feed (name) VALUES
('crm');
INSERT INTO notice (session_id, feed, seq, part, log, owner, created_at, held_until, data) VALUES
('ses_af6bea26a223e6d964a0063a', 'crm', 8, 8, 'bd52d520e49d', 'ada', '2027-01-01T08:00:00.207027Z', '', '{"wait":{"session_id":"ses_af6bea26a223e6d964a0063a","call_id":"call_63da1b57f2e19098cb9cb5c","tool":"refund","arguments":{},"kind":"approval","name":"per_63da1b57f2e19098cb9cb5c"}}'),
('ses_order', 'crm', 15, 4, '747dca9a5c22', 'ada', '2027-01-01T08:00:00.158436Z', '', NULL),
('ses_refund', 'crm', 12, 4, 'e9354061a1fc', 'ada', '2027-01-01T08:00:00.204420Z', '', NULL);
INSERT INTO account (id, session_id, agent, budget, spent, is_shared) VALUES
('evt_63da1b58073c8c2a976d5f2', 'ses_think', NULL, '{"cost":"1"}', '{"steps":1}', 0);
INSERT INTO reservation (account_id, session_id, tokens, cost, cost_e8, cost_e16, cost_e24) VALUES
('evt_63da1b58073c8c2a976d5f2', 'ses_think', 16615, 0, 16430200, 0, 0),
('own_c6ef43c47f8c23627ee5b9f8f5cb406c', 'ses_think', 16615, 0, 16430200, 0, 0);
INSERT INTO owner_limit (owner, limits) VALUES
('ada', '{"per":"month","budget":{"cost":"5"},"prompts_per_minute":100}');
INSERT INTO recent_prompt (owner, time, event_id) VALUES
('ada', '2027-01-01T08:00:00.104268Z', 'evt_4ccb4a5eff807070a7bd3'),
('ada', '2027-01-01T08:00:00.166854Z', 'evt_415b314f3f9cca9cba373'),
('ada', '2027-01-01T08:00:00.223749Z', 'evt_1c0afce53e5985335ab43'),
('ada', '2027-01-01T08:00:00.234244Z', 'evt_235c2d1583ac009e9a3f3');
INSERT INTO daily_usage (owner, day, model, node, steps, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, estimated_tokens, cost, cost_e8, cost_e16, cost_e24) VALUES
('ada', '2027-01-01', 'scripted', '', 4, 503, 24, 0, 0, 307, 0, 124600, 0, 0);
